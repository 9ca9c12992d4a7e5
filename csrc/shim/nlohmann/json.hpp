// functorch's Interpreter.h includes this header, which torch's wheel lacks. These declarations
// let it parse; nothing calls them. A real installation comes earlier on the include path.
#pragma once

#include <string>

namespace nlohmann {

struct json {
  json();
  template <class T>
  explicit json(const T&);
  static json parse(const std::string&);
  std::string dump() const;
  template <class T>
  T get() const;
};

}  // namespace nlohmann
