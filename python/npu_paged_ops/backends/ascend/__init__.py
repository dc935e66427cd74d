"""Private. The Ascend backend: hands checked calls to the plugin, which gives each operator a `.npu` overload."""
