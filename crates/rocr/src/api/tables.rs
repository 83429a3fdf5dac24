//! ROCr's API tables. The layout is inferred from the size, because the AMD table has twice gained
//! entries in the middle with no change of version.

use std::ffi::{c_int, c_void};
use std::marker::PhantomData;
use std::mem::transmute_copy;
use std::slice;
use std::sync::atomic::{AtomicUsize, Ordering};

pub(crate) use aqlhook::hsa::TableOffset;

const CORE_TABLE_SIZE: usize = 1016;
const ROCM_6_4_AMD_TABLE_SIZE: usize = 592;

/// Why the hooks cannot be installed in ROCr's API table.
#[derive(Debug, thiserror::Error)]
pub(crate) enum ApiTableError {
    #[error("ROCr passed no API table")]
    Null,
    #[error(
        "ROCr's {name} table has version {major_version} and {size} bytes, which this release does not support"
    )]
    Unsupported { name: &'static str, major_version: u32, size: usize },
    #[error("ROCr's API table has no {function}")]
    MissingEntry { function: &'static str },
}

/// `ApiTableVersion`, with which every table starts.
#[derive(Clone, Copy)]
#[repr(C)]
struct ApiTableVersion {
    major: u32,
    size: u32,
    step: u32,
    reserved: u32,
}

#[derive(Clone, Copy)]
struct ApiTable {
    base: *mut u8,
    major_version: u32,
    size: usize,
}

impl ApiTable {
    /// # Safety
    /// `base` is null, or points to a table that has its declared size and stays valid.
    unsafe fn from_raw(base: *mut u8) -> Option<Self> {
        // SAFETY: `base` is null or points to a table, which starts with an `ApiTableVersion`.
        let version = unsafe { base.cast::<ApiTableVersion>().as_ref() }?;
        Some(Self { base, major_version: version.major, size: version.size as usize })
    }

    fn get_slot(&self, offset: usize) -> Option<&AtomicUsize> {
        // SAFETY: the slot is within `size`, and `from_raw` requires that the table stays valid.
        (offset + size_of::<usize>() <= self.size)
            .then(|| unsafe { AtomicUsize::from_ptr(self.base.add(offset).cast()) })
    }

    fn get_subtable(&self, offset: usize) -> Option<Self> {
        // SAFETY: the root table's slots hold tables, or null.
        unsafe { Self::from_raw(self.get_slot(offset)?.load(Ordering::Relaxed) as *mut u8) }
    }

    fn to_unsupported_error(self, name: &'static str) -> ApiTableError {
        ApiTableError::Unsupported { name, major_version: self.major_version, size: self.size }
    }
}

/// Which offsets the AMD table has.
#[derive(Clone, Copy)]
enum AmdTableLayout {
    UpTo5_4,
    Is5_5,
    From5_6,
}

impl AmdTableLayout {
    /// Converts an offset in the newest layout to this layout. `None` if this layout lacks the
    /// entry.
    fn translate_offset(self, newest_offset: usize) -> Option<usize> {
        // ROCm 5.6 inserted two copy-engine entries, and 5.5 the three `hsa_amd_spm_` entries.
        let absent_offsets: &[usize] = match self {
            Self::UpTo5_4 => &[144, 152, 408, 416, 424],
            Self::Is5_5 => &[144, 152],
            Self::From5_6 => &[],
        };
        absent_offsets
            .binary_search(&newest_offset)
            .err()
            .map(|absent_count| newest_offset - absent_count * size_of::<usize>())
    }
}

#[derive(Clone, Copy)]
pub(crate) struct ApiTables {
    root: ApiTable,
    core: ApiTable,
    amd: ApiTable,
    amd_layout: AmdTableLayout,
    tools: Option<ApiTable>,
}

// SAFETY: the tables are static memory of ROCr, and are only accessed atomically.
unsafe impl Send for ApiTables {}
// SAFETY: a shared reference only gives atomic access to ROCr's static tables.
unsafe impl Sync for ApiTables {}

impl ApiTables {
    /// # Safety
    /// `root` is null or an `HsaApiTable`, whose tables stay valid while this value is used.
    pub unsafe fn from_raw(root: *mut c_void) -> Result<Self, ApiTableError> {
        // SAFETY: `root` is null or an `HsaApiTable` that stays valid.
        let root = unsafe { ApiTable::from_raw(root.cast()) }.ok_or(ApiTableError::Null)?;
        if !(1..=3).contains(&root.major_version) {
            return Err(root.to_unsupported_error("root"));
        }
        let (core, amd) = root
            .get_subtable(16)
            .zip(root.get_subtable(24))
            .ok_or_else(|| root.to_unsupported_error("root"))?;
        if !(1..=2).contains(&core.major_version) || core.size < CORE_TABLE_SIZE {
            return Err(core.to_unsupported_error("core"));
        }
        let amd_layout = match (amd.major_version, amd.size) {
            (1, 400) => AmdTableLayout::UpTo5_4,
            (1, 424) => AmdTableLayout::Is5_5,
            (1, 456) | (2, 552..) => AmdTableLayout::From5_6,
            _ => return Err(amd.to_unsupported_error("AMD extension")),
        };
        let tools = root.get_subtable(48).filter(|tools| tools.major_version == 1);
        Ok(Self { root, core, amd, amd_layout, tools })
    }

    pub fn log_versions(&self) {
        let tables = [
            ("root", Some(self.root)),
            ("core", Some(self.core)),
            ("amd", Some(self.amd)),
            ("tools", self.tools),
        ];
        for (name, table) in tables {
            if let Some(ApiTable { major_version, size, .. }) = table {
                tracing::debug!(name, major_version, size, "found an API table");
            }
        }
    }

    /// `None` if this runtime's table lacks the entry.
    pub fn get_slot(&self, offset: TableOffset) -> Option<&AtomicUsize> {
        match offset {
            TableOffset::Core(offset) => self.core.get_slot(offset),
            TableOffset::Amd(offset) => {
                self.amd.get_slot(self.amd_layout.translate_offset(offset)?)
            }
            TableOffset::Tools(offset) => self.tools.as_ref()?.get_slot(offset),
        }
    }

    /// Whether ROCr's intercept queue supports marker packets, which it does from ROCm 6.0.
    pub fn has_markers(&self) -> bool {
        self.amd.major_version >= 2
    }

    pub fn has_unknown_entries(&self) -> bool {
        self.core.size > CORE_TABLE_SIZE || self.amd.size > aqlhook::hsa::KNOWN_AMD_TABLE_SIZE
    }

    /// Whether `function` belongs to ROCr, and not to a tool loaded before aqlhook.
    pub fn is_rocr_function(&self, function: usize) -> bool {
        find_module(self.root.base.addr()).is_none_or(|rocr| find_module(function) == Some(rocr))
    }

    /// Whether `hsa_soft_queue_create` may abort the process.
    ///
    /// Before ROCm 6.4 it calls `aligned_alloc` with a size that is not a multiple of the alignment.
    /// glibc accepts that. Other allocators need not, and those of the sanitizers abort.
    pub fn may_abort_in_soft_queue_create(&self) -> bool {
        let [allocator, glibc] =
            [libc::aligned_alloc as *const (), libc::gnu_get_libc_version as *const ()];
        self.amd.size < ROCM_6_4_AMD_TABLE_SIZE
            && find_module(allocator.addr()) != find_module(glibc.addr())
    }
}

/// Returns the load address of the module that contains `address`.
///
/// Unlike `dladdr`, it does not take the lock that `dlopen` holds while constructors run.
fn find_module(address: usize) -> Option<u64> {
    struct ModuleSearch {
        address: u64,
        load_address: Option<u64>,
    }

    unsafe extern "C" fn visit_module(
        module: *mut libc::dl_phdr_info,
        _: usize,
        search: *mut c_void,
    ) -> c_int {
        // SAFETY: the loader passes a valid `module` with `dlpi_phnum` program headers, and
        // `search` points to the `ModuleSearch` in `find_module`.
        let (module, headers, search) = unsafe {
            let headers = slice::from_raw_parts((*module).dlpi_phdr, (*module).dlpi_phnum.into());
            (&*module, headers, &mut *search.cast::<ModuleSearch>())
        };
        let offset = search.address.wrapping_sub(module.dlpi_addr);
        let contains_address = headers.iter().any(|header| {
            header.p_type == libc::PT_LOAD && offset.wrapping_sub(header.p_vaddr) < header.p_memsz
        });
        search.load_address = contains_address.then_some(module.dlpi_addr);
        contains_address.into()
    }

    let mut search = ModuleSearch { address: address as u64, load_address: None };
    // SAFETY: `visit_module` expects a `ModuleSearch`, and `search` outlives the call.
    unsafe { libc::dl_iterate_phdr(Some(visit_module), (&raw mut search).cast()) };
    search.load_address
}

/// One entry of the tables, with the function that it held before aqlhook was loaded (`next`). `F`
/// is the entry's function pointer type.
///
/// Hooks forward to `next`, so earlier tools receive the application's calls. aqlhook's own calls
/// use `next` too, so later tools do not mistake them for the application's.
pub(crate) struct TableEntry<F> {
    pub offset: TableOffset,
    next: AtomicUsize,
    signature: PhantomData<F>,
}

impl<F: Copy> TableEntry<F> {
    pub const fn new(offset: TableOffset) -> Self {
        assert!(size_of::<F>() == size_of::<usize>());
        Self { offset, next: AtomicUsize::new(0), signature: PhantomData }
    }

    /// Saves the entry's current function as `next`. Returns false if this runtime lacks the entry.
    pub fn save_original(&self, tables: &ApiTables) -> bool {
        let next = tables.get_slot(self.offset).map_or(0, |slot| slot.load(Ordering::Relaxed));
        self.next.store(next, Ordering::Relaxed);
        next != 0
    }

    /// Stores `hook` in the entry. A null entry stays null, except in the tools table.
    pub fn install_hook(&self, tables: &ApiTables, hook: F) {
        let should_hook = self.try_next().is_some() || matches!(self.offset, TableOffset::Tools(_));
        if let Some(slot) = tables.get_slot(self.offset).filter(|_| should_hook) {
            // SAFETY: `F` is a function pointer.
            slot.store(unsafe { transmute_copy(&hook) }, Ordering::Release);
        }
    }

    /// Returns the function that the application calls now, which includes every tool's hook.
    pub fn get_outermost(&self, tables: &ApiTables) -> F {
        let slot =
            tables.get_slot(self.offset).expect("an entry is used only where the runtime has it");
        // SAFETY: the slot at `offset` holds a function of type `F`.
        unsafe { transmute_copy(&slot.load(Ordering::Acquire)) }
    }

    #[inline(always)]
    pub fn try_next(&self) -> Option<F> {
        let next = self.next.load(Ordering::Relaxed);
        // SAFETY: `next` is non-null and was read from the slot at `offset`, whose type is `F`.
        (next != 0).then(|| unsafe { transmute_copy(&next) })
    }

    #[inline(always)]
    pub fn next(&self) -> F {
        self.try_next().expect("an entry is used only where the runtime has it")
    }
}
