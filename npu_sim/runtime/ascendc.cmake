# Stands in for CANN's file of this name. Like the real ascendc_library, it finds each kernel's name, argument and type
# in its source, and generates aclrtlaunch_NAME and a header for it. Here that function runs the host model.
get_filename_component(NPU_SIM ${CMAKE_CURRENT_LIST_FILE} REALPATH)
get_filename_component(NPU_SIM ${NPU_SIM}/../.. ABSOLUTE)

set(CMAKE_SKIP_RPATH TRUE)  # as CANN's does

function(ascendc_library target kind)
    set(sub_build ${CMAKE_CURRENT_BINARY_DIR}/${target}_preprocess-prefix)
    if(EXISTS ${sub_build})
        message(FATAL_ERROR "${sub_build} is left from an earlier build, and CANN's cannot run in it again")
    endif()
    file(MAKE_DIRECTORY ${sub_build})

    set(generated ${CMAKE_BINARY_DIR}/include/${target})
    set(stubs "#include \"kernel_operator.h\"\n#include \"${NPU_SIM}/runtime/launcher.h\"\n")
    foreach(source ${ARGN})
        file(READ ${source} text)
        if(NOT text MATCHES "__global__ __aicore__ void ([a-z_]+)\\(([A-Za-z]+) args\\)[^(]*TYPE_DEFAULT\\(([A-Z_0-9]+)")
            message(FATAL_ERROR "${source} has no kernel that starts by declaring its type")
        endif()
        set(name ${CMAKE_MATCH_1})
        set(args ${CMAKE_MATCH_2})
        set(type ${CMAKE_MATCH_3})
        set(launch "extern \"C\" uint32_t aclrtlaunch_${name}(uint32_t blocks, void* stream, ${args}* args)")
        file(CONFIGURE OUTPUT ${generated}/aclrtlaunch_${name}.h
             CONTENT "#define ACLRT_LAUNCH_KERNEL(name) aclrtlaunch_##name\n${launch};\n")
        string(APPEND stubs "extern \"C\" void ${name}(${args});\n${launch} {\n"
               "    return npu_sim::LaunchKernel(\"${name}\", ${type}, blocks, stream, ${name}, *args);\n}\n")
    endforeach()
    set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${ARGN})
    file(CONFIGURE OUTPUT ${generated}/stubs.cpp CONTENT "${stubs}")

    add_library(${target} ${kind} ${ARGN} ${generated}/stubs.cpp)
    target_include_directories(${target} PRIVATE ${NPU_SIM}/include INTERFACE ${generated})
    target_compile_options(${target} PRIVATE -O1 -Wall -Wextra)
    target_link_libraries(${target} PRIVATE ${ASCEND_CANN_PACKAGE_PATH}/lib64/libascendcl.so)
    set_target_properties(${target} PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${CMAKE_BINARY_DIR}/lib)
endfunction()

function(ascendc_compile_definitions target scope)
    target_compile_definitions(${target} ${scope} ${ARGN})
endfunction()

# These are for CANN's compiler, so they are only shown.
function(ascendc_compile_options target scope)
    message(STATUS "Device options of ${target}: ${ARGN}")
endfunction()
