//! Kernel argument memory: its allocation, and checks that an address in a packet is readable from
//! the host.

pub(crate) mod allocations;
pub(crate) mod kernargs;
pub(crate) mod readable_pages;

use std::ptr;

use crate::api::entries::POINTER_INFO;
use crate::api::types::PointerInfo;

/// Returns `None` for memory that ROCr did not allocate or register.
pub(crate) fn get_pointer_info(address: u64) -> Option<PointerInfo> {
    let mut info = PointerInfo { size: size_of::<PointerInfo>() as u32, ..PointerInfo::default() };
    let (null, info_address) = (ptr::null_mut(), (&raw mut info).cast());
    // SAFETY: ROCr accepts any `address`, and writes at most `info.size` bytes.
    let _ = unsafe { POINTER_INFO.next()(address as _, info_address, None, null, null.cast()) };
    (info.kind != 0).then_some(info)
}
