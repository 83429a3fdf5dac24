//! Obtains ROCr's API table before any other tool, when the library is in `LD_PRELOAD`.
//!
//! Each tool saves the entries that it finds in the table, so only tools loaded after aqlhook use
//! its intercept queue.

use std::env;
use std::ffi::{CStr, OsStr, c_char, c_void};
use std::os::unix::ffi::OsStrExt;
use std::sync::atomic::{AtomicBool, Ordering};

use aqlhook_common::rocprofiler::{QUEUE_INTERPOSITION_VARIABLE, V1_TOOLS_VARIABLE};

const REGISTER_SYMBOL_NAME: &CStr = c"rocprofiler_register_library_api_table";
const ROCP_REG_SUCCESS: u32 = 0;
const ROCP_REG_NO_TOOLS: u32 = 1;

/// ROCr 5.3 and later load each library that exports this symbol, even if `HSA_TOOLS_LIB` omits it,
/// in ascending order of its value.
#[unsafe(no_mangle)]
static HSA_AMD_TOOL_PRIORITY: u32 = 0;

#[used]
#[unsafe(link_section = ".init_array")]
static CONSTRUCTOR: extern "C" fn() = init_if_preloaded;

static IS_PRELOADED: AtomicBool = AtomicBool::new(false);

/// For diagnostics. The constructor runs before `main`, when no `tracing` subscriber exists yet.
pub fn is_preloaded() -> bool {
    IS_PRELOADED.load(Ordering::Relaxed)
}

extern "C" fn init_if_preloaded() {
    // SAFETY: `dlopen(NULL)` returns the program's handle, which is valid and resolves only global
    // symbols.
    let global_symbol = unsafe {
        libc::dlsym(libc::dlopen(std::ptr::null(), libc::RTLD_LAZY), REGISTER_SYMBOL_NAME.as_ptr())
    };
    let own_path = find_library_path(init_if_preloaded as _);
    if let Some(path) = own_path.filter(|_| find_library_path(global_symbol) == own_path) {
        IS_PRELOADED.store(true, Ordering::Relaxed);
        prepend_to_tools_lib(path.to_bytes());
        aqlhook_rocr::on_preload();
    }
}

/// ROCr loads `HSA_TOOLS_LIB` before libraries with a priority, and ROCr 5.2 ignores priorities.
fn prepend_to_tools_lib(path: &[u8]) {
    let old_list = env::var_os("HSA_TOOLS_LIB").unwrap_or_default();
    let others = old_list.as_bytes().split(|&byte| byte == b' ').filter(|&other| other != path);
    let new_list = [path].into_iter().chain(others).collect::<Vec<_>>().join(&b' ');
    let new_list = OsStr::from_bytes(new_list.trim_ascii_end());
    // SAFETY: a preloaded library starts before the program does, and so before its threads.
    unsafe {
        if new_list != old_list && !path.iter().any(|byte| b" \"\\".contains(byte)) {
            env::set_var("HSA_TOOLS_LIB", new_list);
        }
        if env::var_os(QUEUE_INTERPOSITION_VARIABLE).is_none() {
            env::set_var(QUEUE_INTERPOSITION_VARIABLE, "0");
        }
    }
}

/// Returns the path of the library that contains `address`.
fn find_library_path(address: *const c_void) -> Option<&'static CStr> {
    // SAFETY: `dladdr` accepts any address. Only this library and the calling runtime are queried,
    // and both stay loaded.
    unsafe {
        let mut info: libc::Dl_info = std::mem::zeroed();
        (libc::dladdr(address, &mut info) != 0).then(|| CStr::from_ptr(info.dli_fname))
    }
}

type RegisterFn = unsafe extern "C-unwind" fn(
    *const c_char,
    *const c_void,
    u32,
    *mut *mut c_void,
    u64,
    *mut c_void,
) -> u32;

/// ROCr and HIP call this function to register their tables with rocprofiler-sdk. ROCr does so
/// before it loads any tool.
#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn rocprofiler_register_library_api_table(
    name: *const c_char,
    caller_address: *const c_void,
    version: u32,
    tables: *mut *mut c_void,
    count: u64,
    id: *mut c_void,
) -> u32 {
    // SAFETY: the arguments are forwarded unchanged. For the name "hsa", `tables[0]` is ROCr's
    // `HsaApiTable`.
    unsafe {
        let is_rocr = count > 0 && !name.is_null() && CStr::from_ptr(name) == c"hsa";
        if is_rocr {
            crate::attach_to_rocr(*tables, "rocprofiler-register");
        }
        let status = find_next_register_function(caller_address)
            .map_or(ROCP_REG_NO_TOOLS, |register| {
                register(name, caller_address, version, tables, count, id)
            });
        // Otherwise ROCr never calls `OnUnload`. rocprofiler-sdk has just written this variable
        // too.
        if is_rocr
            && status == ROCP_REG_SUCCESS
            && env::var_os(V1_TOOLS_VARIABLE).is_none_or(|value| value != "1")
        {
            env::set_var(V1_TOOLS_VARIABLE, "1");
        }
        status
    }
}

/// Returns the next definition of the register function. Python loads ROCm with `RTLD_LOCAL`, and
/// then the definition is visible only from the library that contains `caller_address`.
fn find_next_register_function(caller_address: *const c_void) -> Option<RegisterFn> {
    // SAFETY: the calling library stays loaded and keeps the function mapped, whose type is
    // `RegisterFn`.
    unsafe {
        let mut symbol = libc::dlsym(libc::RTLD_NEXT, REGISTER_SYMBOL_NAME.as_ptr());
        if symbol.is_null() {
            let flags = libc::RTLD_LAZY | libc::RTLD_NOLOAD;
            let caller = std::ptr::NonNull::new(libc::dlopen(
                find_library_path(caller_address)?.as_ptr(),
                flags,
            ))?;
            symbol = libc::dlsym(caller.as_ptr(), REGISTER_SYMBOL_NAME.as_ptr());
            libc::dlclose(caller.as_ptr());
        }
        // For a caller in the main program, `dlsym` searches the global scope and finds this
        // library.
        let is_other_library =
            find_library_path(symbol) != find_library_path(find_next_register_function as _);
        std::mem::transmute::<*mut c_void, Option<RegisterFn>>(symbol).filter(|_| is_other_library)
    }
}
