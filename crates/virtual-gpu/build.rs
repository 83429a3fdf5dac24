//! Sets the linker options of `libaqlhook_virtual_gpu.so`.

fn main() {
    // The packet processor's thread must start without the loader's lock; see `crates/tool/build.rs`.
    println!("cargo::rustc-link-arg-cdylib=-Wl,--wrap=__cxa_thread_atexit_impl");
    println!("cargo::rerun-if-changed=build.rs");
}
