//! Reads a kernel's symbol from its loaded code object.
//!
//! ROCr's loader cannot be queried: it holds its locks while it waits for the GPU to copy code.

use aqlhook_code_object::loaded_image::{ImageMemory, LoadedImage, Pod};

use super::memory::{GpuAddressSpace, PAGE_BYTES};

/// Returns the symbol of the descriptor at `kernel_object`, without `.kd`.
pub(super) fn find_kernel_symbol(memory: &GpuAddressSpace, kernel_object: u64) -> Option<String> {
    // An image is page-aligned, and its descriptors closely follow its tables, so search backwards.
    let first_page = memory.find_buffer_containing(kernel_object).ok()?.address / PAGE_BYTES;
    (first_page..=kernel_object / PAGE_BYTES)
        .rev()
        .find_map(|page| LoadedImage::parse(memory, page * PAGE_BYTES))?
        .find_kernel_name(kernel_object)
}

impl ImageMemory for GpuAddressSpace {
    fn iter_values<T: Pod>(&self, address: u64) -> impl Iterator<Item = T> {
        let size = self
            .find_buffer_containing(address)
            .map_or(0, |buffer| buffer.address + buffer.size - address);
        let first = self.translate_address(address, size).unwrap_or_default().cast::<T>();
        // SAFETY: the `size` bytes at `first` lie in one mapped buffer, and any bytes are a valid
        // `T: Pod`.
        (0..size as usize / size_of::<T>())
            .map(move |index| unsafe { first.add(index).read_unaligned() })
    }
}
