//! One queue's pool of kernarg and scratch buffers.
//!
//! Taking a buffer never waits. Instead the drain asks how many packets the pool can serve before
//! it feeds the chain, and the rest of the batch waits outside every plugin (rule 8).
//!
//! The worker frees buffers without the drain lock. It adds to `total_freed_bytes` and then reads
//! `has_waiting_batch`; the drain sets `has_waiting_batch` and then reads `total_freed_bytes`. Each
//! fences between the two, so one side sees the other.

use std::ptr::NonNull;
use std::sync::Arc;

use crossbeam_queue::SegQueue;
use crossbeam_utils::CachePadded;

use crate::abi::{BUFFER_BYTES_PER_QUEUE, MAX_BUFFER_BYTES_PER_PACKET, RawAgent, RawBuffer};
use crate::backend::{Backend, GpuMemory, Job, JobTiming};
use crate::sync::atomic::{AtomicBool, AtomicUsize, Ordering, fence};
use crate::sync::{Mutex, prefetch_for_writing};

const MIN_BUFFER_BYTES: usize = 64;
/// Smaller buffers are cut from allocations of this size.
const CHUNK_BYTES: usize = 1 << 20;

pub struct BufferPool {
    backend: Arc<dyn Backend>,
    agent: &'static RawAgent,
    /// Resumes the batch that is waiting.
    resume_job: Arc<Job>,
    free_lists: Mutex<FreeLists>,
    /// The bytes of all allocations so far. It changes with `free_lists` locked.
    total_allocated_bytes: AtomicUsize,
    remote_frees: CachePadded<RemoteFreeQueue>,
}

#[derive(Default)]
struct FreeLists {
    /// Zeroed buffers, by the logarithm of their size.
    by_size_class: [Vec<BufferPointer>; 32],
    chunks: Vec<GpuMemory>,
}

#[derive(Default)]
struct RemoteFreeQueue {
    /// Zeroed, each with its capacity.
    buffers: SegQueue<(BufferPointer, usize)>,
    total_freed_bytes: AtomicUsize,
    has_waiting_batch: AtomicBool,
}

#[derive(Clone, Copy)]
struct BufferPointer(NonNull<u8>);

// SAFETY: the pointer is the only one to its part of a chunk.
unsafe impl Send for BufferPointer {}

fn round_to_size_class(size: usize) -> usize {
    size.max(MIN_BUFFER_BYTES).next_power_of_two()
}

impl BufferPool {
    pub fn new(
        backend: Arc<dyn Backend>,
        agent: &'static RawAgent,
        resume_job: Arc<Job>,
    ) -> Arc<Self> {
        let (free_lists, total_allocated_bytes, remote_frees) = Default::default();
        Arc::new(Self {
            backend,
            agent,
            resume_job,
            free_lists,
            total_allocated_bytes,
            remote_frees,
        })
    }

    /// How many packets may allocate `bytes` each now. If none, `resume_job` runs when that
    /// changes.
    ///
    /// An idle pool admits one packet of any size, so that no queue starves.
    pub fn count_admissible_packets(&self, bytes: usize) -> usize {
        let count_admissible = || {
            let freed_bytes = self.remote_frees.total_freed_bytes.load(Ordering::Acquire);
            let bytes_in_use =
                self.total_allocated_bytes.load(Ordering::Relaxed).wrapping_sub(freed_bytes);
            (BUFFER_BYTES_PER_QUEUE.saturating_sub(bytes_in_use) / round_to_size_class(bytes))
                .max(usize::from(bytes_in_use == 0))
        };
        Some(count_admissible()).filter(|&count| count > 0).unwrap_or_else(|| {
            self.remote_frees.has_waiting_batch.store(true, Ordering::Relaxed);
            fence(Ordering::SeqCst);
            count_admissible()
        })
    }

    /// `None` if the backend has no memory.
    pub fn allocate_buffer(self: &Arc<Self>, size: usize) -> Option<PacketBuffer> {
        let (capacity, free_lists) = (round_to_size_class(size), &mut *self.free_lists.lock());
        let size_class = capacity.ilog2() as usize;
        if free_lists.by_size_class[size_class].is_empty() || !self.remote_frees.buffers.is_empty()
        {
            self.refill_free_lists(free_lists, capacity)?;
        }
        let BufferPointer(start) = free_lists.by_size_class[size_class].pop()?;
        // The next one was last in the worker's cache, and its start is where arguments go.
        if let Some(next) = free_lists.by_size_class[size_class].last() {
            prefetch_for_writing(next.0.as_ptr());
        }
        let allocated_bytes =
            self.total_allocated_bytes.load(Ordering::Relaxed).wrapping_add(capacity);
        self.total_allocated_bytes.store(allocated_bytes, Ordering::Relaxed);
        Some(PacketBuffer { start, size, backing: BufferBacking::Pool(Arc::clone(self)) })
    }

    #[inline(never)]
    fn refill_free_lists(&self, free_lists: &mut FreeLists, capacity: usize) -> Option<()> {
        while let Some((start, capacity)) = self.remote_frees.buffers.pop() {
            free_lists.by_size_class[capacity.ilog2() as usize].push(start);
        }
        let free = &mut free_lists.by_size_class[capacity.ilog2() as usize];
        if free.is_empty() {
            let chunk_size = capacity.max(CHUNK_BYTES);
            let chunk = GpuMemory::new(&self.backend, self.agent, chunk_size)?;
            let chunk = free_lists.chunks.push_mut(chunk).start();
            // SAFETY: the chunk is new, and every offset is inside it.
            unsafe {
                chunk.write_bytes(0, chunk_size);
                let offsets = (0..chunk_size).step_by(capacity).rev();
                free.extend(offsets.map(|offset| BufferPointer(chunk.add(offset))));
            }
        }
        Some(())
    }

    /// Memory for the same GPU that is no part of the pool.
    pub fn allocate_unpooled(&self, size: usize) -> Option<GpuMemory> {
        let allowed = Some(size).filter(|&size| size <= MAX_BUFFER_BYTES_PER_PACKET)?;
        let memory = GpuMemory::new(&self.backend, self.agent, allowed)?;
        // SAFETY: the memory is new, and that large.
        unsafe { memory.start().write_bytes(0, size) };
        Some(memory)
    }

    /// Keeps the memory permanently, because hardware may still use it.
    pub fn leak_chunks(&self) {
        std::mem::forget(std::mem::take(&mut self.free_lists.lock().chunks));
    }
}

/// A buffer that returns to its pool when dropped.
pub struct PacketBuffer {
    start: NonNull<u8>,
    size: usize,
    backing: BufferBacking,
}

enum BufferBacking {
    Pool(Arc<BufferPool>),
    /// Other packets use the bytes too, so they stay as they are.
    Shared {
        _memory: Arc<GpuMemory>,
    },
}

// SAFETY: a `PacketBuffer` owns its bytes, or shares them through an `Arc`.
unsafe impl Send for PacketBuffer {}

impl PacketBuffer {
    /// Keeps `size` bytes of `memory` for one more packet.
    pub fn from_shared(memory: &Arc<GpuMemory>, size: usize) -> Self {
        Self {
            start: memory.start(),
            size,
            backing: BufferBacking::Shared { _memory: Arc::clone(memory) },
        }
    }

    pub fn is_shared(&self) -> bool {
        matches!(self.backing, BufferBacking::Shared { .. })
    }

    pub fn to_raw(&self) -> RawBuffer {
        RawBuffer { bytes: self.start.as_ptr().cast(), size: self.size }
    }
}

impl Drop for PacketBuffer {
    fn drop(&mut self) {
        let BufferBacking::Pool(pool) = &self.backing else { return };
        // Zeroed here, which is off the launching thread.
        // SAFETY: `self` owns the bytes until they are on the free list.
        unsafe { self.start.write_bytes(0, self.size) };
        let (capacity, RemoteFreeQueue { buffers, total_freed_bytes: bytes, has_waiting_batch }) =
            (round_to_size_class(self.size), &*pool.remote_frees);
        buffers.push((BufferPointer(self.start), capacity));
        bytes.fetch_add(capacity, Ordering::Release);
        fence(Ordering::SeqCst);
        if has_waiting_batch.load(Ordering::Relaxed)
            && has_waiting_batch.swap(false, Ordering::Relaxed)
        {
            pool.resume_job.schedule(&*pool.backend, JobTiming::Immediate);
        }
    }
}
