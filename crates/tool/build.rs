//! Sets the linker options of `libaqlhook.so`.

fn main() {
    // ROCr closes tool libraries at `hsa_shut_down`. Plugins and their exit handler must stay
    // mapped.
    println!("cargo::rustc-link-arg-cdylib=-Wl,-z,nodelete");
    // `CL_AGENT` uses this name when it cannot hold the library's path.
    println!("cargo::rustc-link-arg-cdylib=-Wl,-soname,libaqlhook.so");
    // glibc registers a thread-local's destructor under the loader's lock, which the program holds
    // when it calls ROCr from a constructor. With this weak symbol undefined, std uses a pthread
    // key.
    println!("cargo::rustc-link-arg-cdylib=-Wl,--wrap=__cxa_thread_atexit_impl");
    println!("cargo::rerun-if-changed=build.rs");
}
