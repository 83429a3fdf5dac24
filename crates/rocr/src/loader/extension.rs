//! The loader extension, `hsa_ven_amd_loader_*`. Functions that an older runtime lacks are `None`.

use std::ffi::c_void;
use std::ptr;

use aqlhook::hsa::{Agent, Executable, LoadedCodeObject, Status, Visitor, Visitor2};
use aqlhook_code_object::LoadInfo;
use aqlhook_code_object::elf::get_image_address_range;

use crate::api::collect_handles;
use crate::api::entries::GET_EXTENSION_TABLE;

pub const EXTENSION_AMD_LOADER: u16 = 0x201;
pub const STORAGE_MEMORY: u32 = 2;
pub const INFO_AGENT: u32 = 3;
pub const INFO_MEMORY_BASE: u32 = 5;
pub const INFO_MEMORY_SIZE: u32 = 6;
pub const INFO_LOAD_DELTA: u32 = 8;
pub const INFO_LOAD_BASE: u32 = 9;
pub const INFO_LOAD_SIZE: u32 = 10;
pub const INFO_URI_LENGTH: u32 = 11;
pub const INFO_URI: u32 = 12;

/// `hsa_ven_amd_loader_1_03_pfn_t`. Version 1.00 has the first three, and 1.01 five.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct LoaderExtension {
    pub query_host_address: Option<unsafe extern "C-unwind" fn(u64, *mut *const u8) -> Status>,
    pub query_segment_descriptors:
        Option<unsafe extern "C-unwind" fn(*mut SegmentDescriptor, *mut usize) -> Status>,
    pub query_executable: usize,
    pub executable_iterate_loaded_code_objects: Option<
        unsafe extern "C-unwind" fn(
            Executable,
            Visitor2<Executable, LoadedCodeObject>,
            *mut c_void,
        ) -> Status,
    >,
    pub loaded_code_object_get_info:
        Option<unsafe extern "C-unwind" fn(LoadedCodeObject, u32, *mut c_void) -> Status>,
    pub code_object_reader_create_from_file_with_offset_size: usize,
    pub iterate_executables:
        Option<unsafe extern "C-unwind" fn(Visitor<Executable>, *mut c_void) -> Status>,
}

/// `hsa_ven_amd_loader_segment_descriptor_t`. From version 2 on, a code object has one.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct SegmentDescriptor {
    pub agent: Agent,
    pub executable: Executable,
    pub code_object_storage_type: u32,
    pub code_object_storage_base: u64,
    pub code_object_storage_size: u64,
    pub code_object_storage_offset: u64,
    pub segment_base: u64,
    pub segment_size: u64,
}

/// A loaded code object, and where the loader read its ELF file.
pub struct LoadedObjectInfo {
    pub file_address: u64,
    pub file_size: usize,
    load_info: LoadInfo,
    has_load_delta: bool,
}

impl LoadedObjectInfo {
    pub fn load_info(&self) -> &LoadInfo {
        &self.load_info
    }

    pub fn into_load_info(mut self, file: &[u8]) -> LoadInfo {
        if !self.has_load_delta {
            self.load_info.load_delta = self
                .load_info
                .address_range
                .start
                .wrapping_sub(get_image_address_range(file).start)
                as i64;
        }
        self.load_info
    }
}

impl LoaderExtension {
    pub fn query_table() -> Result<Self, Status> {
        let mut table = Self::default();
        let start = (&raw mut table).cast();
        // SAFETY: the runtime writes at most `size_of::<Self>()` bytes to `start`.
        unsafe { GET_EXTENSION_TABLE.next()(EXTENSION_AMD_LOADER, 1, size_of::<Self>(), start) }
            .ok()?;
        Ok(table)
    }

    /// Returns the code object that `executable` has just loaded, which is `handle` if that is
    /// `Some`.
    ///
    /// # Safety
    /// `executable` and `handle` are valid, and the load succeeded.
    pub unsafe fn find_last_loaded_object(
        &self,
        executable: Executable,
        handle: Option<LoadedCodeObject>,
    ) -> Option<LoadedObjectInfo> {
        // SAFETY: `executable` is valid, and `handle` is one of its loaded code objects.
        unsafe {
            let handle = handle.or_else(|| self.list_code_object_handles(executable).pop());
            handle.and_then(|handle| self.query_loaded_object(executable, handle)).or_else(|| {
                self.query_segments()
                    .iter()
                    .rfind(|segment| segment.executable == executable)?
                    .describe_loaded_object()
            })
        }
    }

    /// Every code object of every executable.
    ///
    /// # Safety
    /// No executable is destroyed meanwhile.
    pub unsafe fn list_loaded_objects(&self) -> Vec<LoadedObjectInfo> {
        let Some(iterate) = self.iterate_executables else {
            return self
                .query_segments()
                .iter()
                .filter_map(SegmentDescriptor::describe_loaded_object)
                .collect();
        };
        let mut objects = Vec::new();
        // SAFETY: no executable is destroyed during the iteration, and `collect_handles` passes a
        // matching callback and data.
        unsafe {
            for executable in collect_handles(|visit, data| iterate(Some(visit), data)) {
                let handles = self.list_code_object_handles(executable).into_iter();
                objects.extend(
                    handles.filter_map(|handle| self.query_loaded_object(executable, handle)),
                );
            }
        }
        objects
    }

    /// The loader's host copy of a code object's image.
    ///
    /// # Safety
    /// The code object stays loaded for `'a`.
    pub unsafe fn get_host_image<'a>(&self, load_info: &LoadInfo) -> Option<&'a [u8]> {
        let mut start = ptr::null();
        // SAFETY: the code object stays loaded for `'a`, and its host copy has the size of
        // `address_range`.
        unsafe {
            self.query_host_address?(load_info.address_range.start, &mut start).ok().ok()?;
            Some(std::slice::from_raw_parts(
                start,
                (load_info.address_range.end - load_info.address_range.start) as usize,
            ))
        }
    }

    /// The fallback for old runtimes. A ROCr with assertions aborts here if its newest executable
    /// is empty.
    fn query_segments(&self) -> Vec<SegmentDescriptor> {
        let Some(query) = self.query_segment_descriptors else { return Vec::new() };
        // The query fails if another thread changes the count between its two calls.
        let attempt = |_| {
            let mut count = 0;
            // SAFETY: the first call only writes `count`, and `segments` has `count` elements for
            // the second.
            unsafe {
                query(ptr::null_mut(), &mut count).ok().ok()?;
                let mut segments = vec![SegmentDescriptor::default(); count];
                (count == 0 || query(segments.as_mut_ptr(), &mut count) == Status::SUCCESS)
                    .then_some(segments)
            }
        };
        (0..100).find_map(attempt).unwrap_or_default()
    }

    /// # Safety
    /// `executable` is valid.
    unsafe fn list_code_object_handles(&self, executable: Executable) -> Vec<LoadedCodeObject> {
        unsafe extern "C-unwind" fn push_handle(
            _: Executable,
            handle: LoadedCodeObject,
            handles: *mut c_void,
        ) -> Status {
            // SAFETY: `handles` points to the vector in `list_code_object_handles`, which outlives the
            // iteration.
            unsafe { (*handles.cast::<Vec<LoadedCodeObject>>()).push(handle) };
            Status::SUCCESS
        }
        let mut handles = Vec::<LoadedCodeObject>::new();
        if let Some(iterate) = self.executable_iterate_loaded_code_objects {
            // SAFETY: `executable` is valid, and `push_handle` expects this vector.
            let _ = unsafe { iterate(executable, Some(push_handle), (&raw mut handles).cast()) };
        }
        handles
    }

    /// # Safety
    /// `handle` is a code object of `executable`.
    unsafe fn query_loaded_object(
        &self,
        executable: Executable,
        handle: LoadedCodeObject,
    ) -> Option<LoadedObjectInfo> {
        // Query the URI first: a failed load has none, and querying its addresses may crash ROCr.
        // SAFETY: `handle` is a loaded code object.
        let (uri, query) = unsafe {
            (self.query_uri(handle)?, |attribute| self.query_attribute(handle, attribute))
        };
        let base = query(INFO_LOAD_BASE)?;
        let load_info = LoadInfo {
            agent: query(INFO_AGENT).unwrap_or(0),
            executable: executable.0,
            address_range: base..base + query(INFO_LOAD_SIZE)?,
            load_delta: query(INFO_LOAD_DELTA)? as i64,
            uri,
        };
        let (file_address, file_size) =
            (query(INFO_MEMORY_BASE)?, query(INFO_MEMORY_SIZE)? as usize);
        Some(LoadedObjectInfo { file_address, file_size, load_info, has_load_delta: true })
    }

    /// Reads an attribute of up to 8 bytes.
    ///
    /// # Safety
    /// `handle` is a loaded code object, and `attribute` has at most 8 bytes.
    unsafe fn query_attribute(&self, handle: LoadedCodeObject, attribute: u32) -> Option<u64> {
        let mut value = 0;
        // SAFETY: `handle` is a loaded code object, and `attribute` fits in `value`.
        let status = unsafe {
            self.loaded_code_object_get_info?(handle, attribute, (&raw mut value).cast())
        };
        status.ok().ok().map(|()| value)
    }

    /// # Safety
    /// `handle` is a loaded code object.
    unsafe fn query_uri(&self, handle: LoadedCodeObject) -> Option<String> {
        // SAFETY: `handle` is a loaded code object, and `text` has `length` bytes plus a NUL.
        unsafe {
            let length = self.query_attribute(handle, INFO_URI_LENGTH)? as usize;
            let mut text = vec![0u8; length + 1];
            self.loaded_code_object_get_info?(handle, INFO_URI, text.as_mut_ptr().cast())
                .ok()
                .ok()?;
            Some(String::from_utf8_lossy(&text[..length]).into())
        }
    }
}

impl SegmentDescriptor {
    fn describe_loaded_object(&self) -> Option<LoadedObjectInfo> {
        (self.code_object_storage_type == STORAGE_MEMORY).then(|| LoadedObjectInfo {
            file_address: self.code_object_storage_base,
            file_size: self.code_object_storage_size as usize,
            load_info: LoadInfo {
                agent: self.agent.0,
                executable: self.executable.0,
                address_range: self.segment_base..self.segment_base + self.segment_size,
                ..LoadInfo::default()
            },
            has_load_delta: false,
        })
    }
}
