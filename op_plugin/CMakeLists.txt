# Builds the kernels with CANN and the plugin with the host compiler. setup.py runs this and sets:
#   ASCEND_CANN_PACKAGE_PATH, ASCENDC_CMAKE, SOC_VERSION, TORCH_DIR, TORCH_NPU_DIR
cmake_minimum_required(VERSION 3.18)
project(npu_paged_ops LANGUAGES C CXX)

set(CMAKE_CXX_STANDARD 17)
set(RUN_MODE npu CACHE STRING "CANN's build mode")
set(ASCEND_KERNEL_LAUNCH_ONLY ON)  # nothing uses <<<>>>, so the kernels need no second compilation as host code
include(${ASCENDC_CMAKE})

# CANN's sub-builds link their objects in place, so they fail when run again in the same folder.
file(GLOB EARLIER_SUB_BUILDS ${CMAKE_BINARY_DIR}/npu_paged_ops_kernels_*-prefix)
foreach(folder IN LISTS EARLIER_SUB_BUILDS)
    file(REMOVE_RECURSE ${folder})
endforeach()

get_filename_component(KERNELS ${CMAKE_CURRENT_LIST_DIR}/../kernels_ascendc ABSOLUTE)
ascendc_library(npu_paged_ops_kernels SHARED
    ${KERNELS}/attention.cpp
    ${KERNELS}/attention_combine.cpp
    ${KERNELS}/attention_options.cpp
    ${KERNELS}/attention_sparse.cpp
    ${KERNELS}/cache_load.cpp
    ${KERNELS}/cache_store.cpp
    ${KERNELS}/merge.cpp
    ${KERNELS}/probe_mixed.cpp
    ${KERNELS}/probe_vector.cpp
    ${KERNELS}/rope.cpp)
ascendc_compile_definitions(npu_paged_ops_kernels PRIVATE K_MAX_SHAPE_DIM=0)  # no tensor handle needs a shape

# The kernels set all their own events, and the host model has checked them with no others.
if(NOT "$ENV{NPU_PAGED_OPS_AUTO_SYNC}" STREQUAL "1")
    ascendc_compile_options(npu_paged_ops_kernels PRIVATE --cce-auto-sync=off)
endif()

# Apart from the plugin, so that CANN's ACL headers and torch_npu's copy of them never meet.
add_library(npu_paged_ops_launch STATIC ${KERNELS}/launch.cpp)
target_include_directories(npu_paged_ops_launch SYSTEM PRIVATE ${ASCEND_CANN_PACKAGE_PATH}/include)
target_link_libraries(npu_paged_ops_launch PRIVATE npu_paged_ops_kernels)
set_target_properties(npu_paged_ops_launch PROPERTIES POSITION_INDEPENDENT_CODE ON)

add_library(npu_paged_ops_plugin MODULE
    attention.cpp cache.cpp device.cpp merge.cpp passes.cpp rope.cpp tiling.cpp)
target_include_directories(npu_paged_ops_plugin PRIVATE ${KERNELS})
target_include_directories(npu_paged_ops_plugin SYSTEM PRIVATE
    ${TORCH_DIR}/include
    ${TORCH_DIR}/include/torch/csrc/api/include
    ${TORCH_NPU_DIR}/include
    ${TORCH_NPU_DIR}/include/third_party/acl/inc
    ${TORCH_NPU_DIR}/include/third_party/hccl/inc)
target_link_directories(npu_paged_ops_plugin PRIVATE
    ${TORCH_DIR}/lib ${TORCH_NPU_DIR}/lib ${ASCEND_CANN_PACKAGE_PATH}/lib64)
target_link_libraries(npu_paged_ops_plugin PRIVATE npu_paged_ops_launch c10 torch_cpu torch_npu ascendcl)
target_compile_options(npu_paged_ops_launch PRIVATE -Wall -Wextra)
target_compile_options(npu_paged_ops_plugin PRIVATE -Wall -Wextra)

# The kernels' library lies beside the plugin. CANN's CMake turns off CMake's own handling of such paths.
target_link_options(npu_paged_ops_plugin PRIVATE "LINKER:-rpath,$ORIGIN")

# One translation unit parses torch's headers once.
set_target_properties(npu_paged_ops_plugin PROPERTIES
    CXX_STANDARD 20
    UNITY_BUILD ON
    LIBRARY_OUTPUT_DIRECTORY ${CMAKE_BINARY_DIR}/lib)
