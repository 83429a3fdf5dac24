//! GPU memory for the argument bytes of one queue's dispatches.

use std::collections::VecDeque;

use aqlhook::sim::Gpu;
use aqlhook_capture_format::format::MAX_ARGUMENT_BYTES;

const CHUNK_BYTES: usize = 2 * MAX_ARGUMENT_BYTES;
/// An address in the null page, used for arguments that were not recorded.
const UNMAPPED_ADDRESS: u64 = 0x100;

/// The addresses of chunks that no queue is using.
pub(crate) type FreeChunks = Vec<u64>;

#[derive(Default)]
pub(crate) struct KernargArena {
    /// The address of each chunk, and the number of the last packet that uses it.
    chunks: VecDeque<(u64, u64)>,
    /// The unused size of the last chunk.
    remaining_bytes: usize,
}

impl KernargArena {
    /// Stores `bytes` and returns the replacement for `recorded_address`. A null address stays
    /// null, and any other keeps its misalignment.
    #[inline]
    pub fn store_kernargs(
        &mut self,
        gpu: &Gpu,
        free_chunks: &mut FreeChunks,
        packet_number: u64,
        recorded_address: u64,
        bytes: &[u8],
    ) -> u64 {
        let misalignment = recorded_address % 16;
        if recorded_address == 0 || bytes.is_empty() {
            return if recorded_address == 0 { 0 } else { UNMAPPED_ADDRESS + misalignment };
        }
        let size = (misalignment as usize + bytes.len()).next_multiple_of(64);
        if size > self.remaining_bytes {
            let chunk = free_chunks.pop().unwrap_or_else(|| gpu.allocate(&vec![0u8; CHUNK_BYTES]));
            self.chunks.push_back((chunk, packet_number));
            self.remaining_bytes = CHUNK_BYTES;
        }
        let (chunk, last_packet_number) =
            self.chunks.back_mut().expect("the last chunk has `size` free bytes");
        let address = *chunk + (CHUNK_BYTES - self.remaining_bytes) as u64 + misalignment;
        (*last_packet_number, self.remaining_bytes) = (packet_number, self.remaining_bytes - size);
        gpu.write(address, bytes);
        address
    }

    /// Frees the chunks that only packets numbered below `end` use.
    pub fn free_chunks_below(&mut self, end: u64, free_chunks: &mut FreeChunks) {
        while let Some((chunk, _)) =
            self.chunks.pop_front_if(|(_, last_packet_number)| *last_packet_number < end)
        {
            free_chunks.push(chunk);
        }
        if self.chunks.is_empty() {
            self.remaining_bytes = 0;
        }
    }
}
