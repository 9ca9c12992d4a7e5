// Include this in place of ATen/ExpandUtils.h, which would declare every op of torch and so add
// seconds to the file's compile time.
#pragma once

#ifndef AT_PER_OPERATOR_HEADERS
#define AT_PER_OPERATOR_HEADERS
#endif

#include <ATen/ExpandUtils.h>
