//! Catches this library's panics, and lets every other unwind pass.
//!
//! `catch_unwind` alone aborts on a C++ exception and on `pthread_cancel`. Both can come out of an
//! HSA function, from the application's callbacks, and must reach the application through a detour.
//! So the catching frame has a personality routine of its own, as the Itanium C++ ABI defines it.

use std::any::Any;
use std::arch::naked_asm;
use std::ffi::{c_int, c_void};
use std::panic::{AssertUnwindSafe, catch_unwind};

const UA_SEARCH_PHASE: c_int = 1;
const UA_HANDLER_FRAME: c_int = 4;
const URC_HANDLER_FOUND: c_int = 6;
const URC_INSTALL_CONTEXT: c_int = 7;
const URC_CONTINUE_UNWIND: c_int = 8;
/// The DWARF number of `rax`.
const RETURN_REGISTER: c_int = 0;
/// The size of the `xor eax, eax` that follows the call in [`call_and_catch`].
const LANDING_PAD_OFFSET: usize = 2;

unsafe extern "C-unwind" {
    fn _Unwind_GetIP(context: *mut c_void) -> usize;
    fn _Unwind_SetIP(context: *mut c_void, address: usize);
    fn _Unwind_SetGR(context: *mut c_void, register: c_int, value: usize);
    fn _Unwind_RaiseException(exception: *mut c_void) -> c_int;
}

pub(super) fn catch_own_panic<F: FnMut()>(mut closure: F) -> Result<(), Box<dyn Any + Send>> {
    unsafe extern "C-unwind" fn call_closure<F: FnMut()>(closure: *mut c_void) {
        // SAFETY: `closure` points to the `F` that `catch_own_panic` owns during the call.
        unsafe { (*closure.cast::<F>())() }
    }
    // SAFETY: `call_closure::<F>` expects a pointer to an `F`, which `closure` is.
    let exception = unsafe { call_and_catch((&raw mut closure).cast(), call_closure::<F>) };
    if exception.is_null() {
        return Ok(());
    }
    // SAFETY: `exception` is a panic of this thread that no handler has consumed. Raising it again
    // passes it to `catch_unwind`, which frees it and resets the panic count.
    catch_unwind(AssertUnwindSafe(|| unsafe { _ = _Unwind_RaiseException(exception) }))
}

/// Returns null, or the exception object of a panic in `function(data)`.
#[unsafe(naked)]
unsafe extern "C-unwind" fn call_and_catch(
    data: *mut c_void,
    function: unsafe extern "C-unwind" fn(*mut c_void),
) -> *mut c_void {
    naked_asm!(
        ".cfi_startproc",
        // DW_EH_PE_pcrel | DW_EH_PE_sdata4
        ".cfi_personality 0x1b, {personality}",
        "sub rsp, 8",
        ".cfi_adjust_cfa_offset 8",
        "call rsi",
        "xor eax, eax",
        "add rsp, 8",
        ".cfi_adjust_cfa_offset -8",
        "ret",
        ".cfi_endproc",
        personality = sym personality,
    )
}

unsafe extern "C" fn personality(
    _version: c_int,
    actions: c_int,
    _class: u64,
    exception: *mut c_void,
    context: *mut c_void,
) -> c_int {
    if actions & UA_SEARCH_PHASE != 0 && std::thread::panicking() {
        return URC_HANDLER_FOUND;
    }
    if actions & UA_HANDLER_FRAME == 0 {
        return URC_CONTINUE_UNWIND;
    }
    // SAFETY: `context` is the frame of `call_and_catch`, stopped at the return from its call.
    unsafe {
        _Unwind_SetGR(context, RETURN_REGISTER, exception.addr());
        _Unwind_SetIP(context, _Unwind_GetIP(context) + LANDING_PAD_OFFSET);
    }
    URC_INSTALL_CONTEXT
}
