//! The GPU address space: buffer objects, address translation and checked accesses.
//!
//! Every device descriptor refers to one sparse memfd, so ROCr's `mmap` calls need no interposer.
//! The doorbells are at offset 0, and a buffer's offset equals its address.

use std::collections::{BTreeMap, HashMap};
use std::fs::File;
use std::os::fd::{AsRawFd, FromRawFd, RawFd};
use std::sync::RwLock;
use std::sync::atomic::AtomicU64;
use std::{io, mem, ptr};

use aqlhook::sync::ignore_poison;
use rustix::process::{Resource, getrlimit};
use zerocopy::FromBytes;

use super::Errno;

pub(super) const PAGE_BYTES: u64 = 4096;
pub(super) const VRAM_BYTES: u64 = 16 << 30;
pub(super) const ADDRESS_LIMIT: u64 = 1 << 47;
pub(super) const DOORBELL_COUNT: usize = 1024;

const ALLOC_MEM_FLAGS_VRAM: u32 = 1 << 0;
const ALLOC_MEM_FLAGS_GTT: u32 = 1 << 1;
const ALLOC_MEM_FLAGS_USERPTR: u32 = 1 << 2;

/// An address that is not mapped to the GPU, or is misaligned.
#[derive(Clone, Copy, Debug)]
pub(super) struct BadAddress(pub u64);

#[derive(Clone, Copy)]
pub(super) struct BufferObject {
    pub gpu_index: usize,
    pub address: u64,
    pub size: u64,
    pub flags: u32,
    /// The host address of pinned application memory, with `ALLOC_MEM_FLAGS_USERPTR`.
    pub userptr_address: u64,
}

impl BufferObject {
    fn host_address(&self) -> u64 {
        if self.flags & ALLOC_MEM_FLAGS_USERPTR != 0 { self.userptr_address } else { self.address }
    }

    fn vram_bytes(&self) -> u64 {
        if self.flags & ALLOC_MEM_FLAGS_VRAM != 0 { self.size } else { 0 }
    }
}

pub(super) struct GpuAddressSpace {
    file: File,
    file_id: Option<(u64, u64)>,
    pub doorbells: &'static [AtomicU64; DOORBELL_COUNT],
    table: RwLock<BufferObjectTable>,
}

#[derive(Default)]
struct BufferObjectTable {
    by_handle: HashMap<u64, BufferObject>,
    /// The buffers that are mapped to a GPU.
    by_address: BTreeMap<u64, BufferObject>,
    last_handle: u64,
    available_vram: Vec<u64>,
}

impl GpuAddressSpace {
    pub fn new(gpu_count: usize) -> io::Result<Self> {
        // `set_len` above `RLIMIT_FSIZE` would raise SIGXFSZ.
        if getrlimit(Resource::Fsize).current.is_some_and(|limit| limit < ADDRESS_LIMIT) {
            return Err(io::Error::other(
                "the backing memfd is a sparse file of 128 TiB, which requires `ulimit -f unlimited`",
            ));
        }
        // SAFETY: the name is a C string, and a new descriptor has no other owner.
        let file = unsafe {
            match libc::memfd_create(c"aqlhook-virtual-gpu".as_ptr(), libc::MFD_CLOEXEC) {
                -1 => return Err(io::Error::last_os_error()),
                descriptor => File::from_raw_fd(descriptor),
            }
        };
        file.set_len(ADDRESS_LIMIT)?;
        let (protection, descriptor) = (libc::PROT_READ | libc::PROT_WRITE, file.as_raw_fd());
        // SAFETY: the mapping is new, has the array's size, and is never removed.
        let doorbells = unsafe {
            match libc::mmap(
                ptr::null_mut(),
                DOORBELL_COUNT * 8,
                protection,
                libc::MAP_SHARED,
                descriptor,
                0,
            ) {
                libc::MAP_FAILED => return Err(io::Error::last_os_error()),
                mapping => &*mapping.cast(),
            }
        };
        let table = RwLock::new(BufferObjectTable {
            available_vram: vec![VRAM_BYTES; gpu_count],
            ..BufferObjectTable::default()
        });
        Ok(Self { file, file_id: get_file_id(descriptor), doorbells, table })
    }

    pub fn file(&self) -> &File {
        &self.file
    }

    pub fn is_backing_file(&self, descriptor: RawFd) -> bool {
        get_file_id(descriptor) == self.file_id
    }

    pub fn get_available_vram(&self, gpu_index: usize) -> u64 {
        ignore_poison(self.table.read()).available_vram[gpu_index]
    }

    /// Returns the buffer's handle.
    pub fn allocate(&self, mut buffer: BufferObject) -> Result<u64, Errno> {
        buffer.size = buffer.size.checked_next_multiple_of(PAGE_BYTES).ok_or(libc::ENOMEM)?;
        let table = &mut *ignore_poison(self.table.write());
        let available = &mut table.available_vram[buffer.gpu_index];
        *available = available.checked_sub(buffer.vram_bytes()).ok_or(libc::ENOMEM)?;
        table.last_handle += 1;
        table.by_handle.insert(table.last_handle, buffer);
        Ok(table.last_handle)
    }

    pub fn free(&self, handle: u64) -> Result<(), Errno> {
        let mut table = ignore_poison(self.table.write());
        let buffer = table.by_handle.remove(&handle).ok_or(libc::EINVAL)?;
        table.by_address.remove(&buffer.address);
        table.available_vram[buffer.gpu_index] += buffer.vram_bytes();
        drop(table);
        if buffer.flags & ALLOC_MEM_FLAGS_USERPTR == 0 && buffer.address != 0 {
            let mode = libc::FALLOC_FL_PUNCH_HOLE | libc::FALLOC_FL_KEEP_SIZE;
            let (offset, bytes) = (buffer.address as i64, buffer.size as i64);
            // SAFETY: the range belongs to the freed buffer, so nothing uses its pages.
            unsafe { libc::fallocate(self.file.as_raw_fd(), mode, offset, bytes) };
        }
        Ok(())
    }

    /// Maps the buffer `handle` to all GPUs.
    ///
    /// # Safety
    /// The buffer's addresses are reserved for it, and stay mapped on the host until it is freed.
    pub unsafe fn map(&self, handle: u64) -> Result<(), Errno> {
        let mut table = ignore_poison(self.table.write());
        let buffer = *table.by_handle.get(&handle).ok_or(libc::EINVAL)?;
        // ROCr maps device memory `PROT_NONE`, but the virtual GPU accesses it from the host.
        let protection = libc::PROT_READ | libc::PROT_WRITE;
        if buffer.flags & (ALLOC_MEM_FLAGS_VRAM | ALLOC_MEM_FLAGS_GTT) != 0
            // SAFETY: the address range is reserved for `buffer`.
            && unsafe { libc::mprotect(buffer.address as _, buffer.size as usize, protection) } != 0
        {
            return Err(libc::ENOMEM);
        }
        table.by_address.insert(buffer.address, buffer);
        Ok(())
    }

    pub fn find_buffer_containing(&self, address: u64) -> Result<BufferObject, BadAddress> {
        let table = ignore_poison(self.table.read());
        let preceding = table.by_address.range(..=address).next_back().map(|(_, buffer)| *buffer);
        preceding.filter(|buffer| address - buffer.address < buffer.size).ok_or(BadAddress(address))
    }

    /// Returns the host address of `bytes` bytes at `address`, which must be in one buffer.
    pub fn translate_address(&self, address: u64, bytes: u64) -> Result<*mut u8, BadAddress> {
        let buffer = self.find_buffer_containing(address)?;
        let offset = address - buffer.address;
        if bytes > buffer.size - offset {
            return Err(BadAddress(buffer.address + buffer.size));
        }
        Ok((buffer.host_address() + offset) as *mut u8)
    }

    /// Returns a reference to an aligned value that other threads may access concurrently.
    ///
    /// # Safety
    /// Every bit pattern is a valid `T`, and each field of `T` is atomic or is not accessed.
    pub unsafe fn get_shared_ref<T>(&self, address: u64) -> Result<&T, BadAddress> {
        let value = self.translate_address(address, size_of::<T>() as u64)?.cast::<T>();
        // SAFETY: `value` is aligned and in a mapped buffer, and `T` allows any bits and shared
        // use.
        value.is_aligned().then(|| unsafe { &*value }).ok_or(BadAddress(address))
    }

    pub fn read<T: FromBytes>(&self, address: u64) -> Result<T, BadAddress> {
        // SAFETY: the range is in a mapped buffer, and `T: FromBytes` allows any bit pattern.
        Ok(unsafe {
            self.translate_address(address, size_of::<T>() as u64)?.cast::<T>().read_unaligned()
        })
    }

    pub fn copy(&self, destination: u64, source: u64, bytes: u64) -> Result<(), BadAddress> {
        if bytes > 0 {
            // SAFETY: `translate_address` checks that both ranges are in mapped buffers.
            unsafe {
                ptr::copy(
                    self.translate_address(source, bytes)?,
                    self.translate_address(destination, bytes)?,
                    bytes as usize,
                )
            };
        }
        Ok(())
    }

    /// Fills `bytes` bytes at `destination` with the `pattern_bytes` bytes at address `pattern`.
    pub fn fill(
        &self,
        destination: u64,
        bytes: u64,
        pattern: u64,
        pattern_bytes: u64,
    ) -> Result<(), BadAddress> {
        let mut filled_bytes = pattern_bytes.min(bytes);
        self.copy(destination, pattern, filled_bytes)?;
        while (1..bytes).contains(&filled_bytes) {
            let chunk_bytes = filled_bytes.min(bytes - filled_bytes);
            self.copy(destination + filled_bytes, destination, chunk_bytes)?;
            filled_bytes += chunk_bytes;
        }
        Ok(())
    }

    /// Copies `size[0]` bytes of each of `size[1]` rows in `size[2]` slices.
    pub fn copy_rect(
        &self,
        destination: PitchedAddress,
        source: PitchedAddress,
        size: [u64; 3],
    ) -> Result<(), BadAddress> {
        let mut rows = (0..size[2]).flat_map(|z| (0..size[1]).map(move |y| (y, z)));
        rows.try_for_each(|(y, z)| {
            self.copy(destination.get_row_address(y, z), source.get_row_address(y, z), size[0])
        })
    }
}

/// The source or destination of a 3D copy. Pitches are in bytes.
#[derive(Clone, Copy)]
pub(super) struct PitchedAddress {
    pub start: u64,
    pub row_pitch: u64,
    pub slice_pitch: u64,
}

impl PitchedAddress {
    pub fn get_row_address(&self, y: u64, z: u64) -> u64 {
        self.start + y * self.row_pitch + z * self.slice_pitch
    }
}

fn get_file_id(descriptor: RawFd) -> Option<(u64, u64)> {
    // SAFETY: a zeroed `stat` is valid, and `fstat` writes only to `status`.
    unsafe {
        let mut status: libc::stat = mem::zeroed();
        (libc::fstat(descriptor, &mut status) == 0).then_some((status.st_dev, status.st_ino))
    }
}
