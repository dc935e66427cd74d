"""Private. The Ascend backend: hands checked calls to the plugin, which registers a `.npu` overload of each operator."""
