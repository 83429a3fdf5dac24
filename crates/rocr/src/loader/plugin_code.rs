//! Loads the code objects that plugins supply, each as a separate executable.

use std::ffi::CString;
use std::ptr;

use aqlhook::hsa::{Agent, CodeObjectReader, Executable, LoadedCodeObject, Status};
use aqlhook_code_object::{LoadInfo, SharedBytes};

use super::{CodeObjectTracker, log_load};
use crate::api::entries::*;

const PROFILE_FULL: u32 = 1;
const DEFAULT_ROUNDING_MODE: u32 = 0;

pub(crate) fn load_code_object(
    agent: Agent,
    bytes: &SharedBytes,
    variables: &[(CString, u64)],
) -> Result<LoadInfo, Status> {
    let tracker = CodeObjectTracker::get_current().ok_or(Status::NOT_INITIALIZED)?;
    let (mut executable, mut reader) = (Executable::default(), CodeObjectReader::default());
    let (file, mut handle) = ((**bytes).as_ref(), LoadedCodeObject::default());
    // SAFETY: ROCr is initialized while there is a tracker, and each handle is used only after its
    // creation. The `CodeObject` owns `bytes`, which debuggers read, until it is unloaded.
    let load_info = unsafe {
        EXECUTABLE_CREATE.next()(PROFILE_FULL, DEFAULT_ROUNDING_MODE, ptr::null(), &mut executable)
            .ok()?;
        let load_and_freeze = |reader| {
            for (name, address) in variables {
                DEFINE_VARIABLE.next()(executable, agent, name.as_ptr(), *address as *mut _)
                    .ok()?;
            }
            LOAD_AGENT_CODE_OBJECT.next()(executable, agent, reader, ptr::null(), &mut handle)
                .ok()?;
            let object_info = tracker.extension.find_last_loaded_object(executable, Some(handle));
            EXECUTABLE_FREEZE.next()(executable, ptr::null()).ok()?;
            object_info.map(|object_info| object_info.into_load_info(file)).ok_or(Status::ERROR)
        };
        let reader_status =
            READER_CREATE.next()(file.as_ptr().cast(), file.len(), &mut reader).ok();
        let load_info = reader_status.map(|()| reader).and_then(load_and_freeze);
        if reader_status.is_ok() {
            let _ = READER_DESTROY.next()(reader);
        }
        load_info.inspect_err(|_| unload_executable(executable))?
    };
    log_load(&load_info, file.len(), "plugin");
    Ok(load_info)
}

pub(crate) fn unload_executable(executable: Executable) {
    if CodeObjectTracker::get_current().is_some() {
        // SAFETY: ROCr is initialized while there is a tracker, and rejects an unknown handle.
        let _ = unsafe { EXECUTABLE_DESTROY.next()(executable) };
    }
}
