"""The ops that batchrules defines. Each has its checks, and a module for each backend."""
