//! An SDMA (copy engine) queue, with the commands that ROCr writes for gfx9. Indices are in bytes.

use std::sync::atomic::{AtomicU32, AtomicU64, Ordering};

use aqlhook::host::virtual_gpu::print_diagnostic;
use aqlhook::sim::processor::StepResult;

use super::memory::{BadAddress, PitchedAddress};
use super::queues::{CreateQueueArgs, QueueEngine};
use super::{Driver, clock};

const SDMA_OP_NOP: u64 = 0;
const SDMA_OP_COPY: u64 = 1;
const SDMA_OP_FENCE: u64 = 5;
const SDMA_OP_TRAP: u64 = 6;
const SDMA_OP_POLL_REGMEM: u64 = 8;
const SDMA_OP_ATOMIC: u64 = 10;
const SDMA_OP_TIMESTAMP: u64 = 13;

const SDMA_SUBOP_COPY_LINEAR: u64 = 0;
const SDMA_SUBOP_COPY_LINEAR_RECT: u64 = 4;
const SDMA_POLL_FUNCTION_EQUAL: u64 = 3;
const SDMA_ATOMIC_ADD64: u64 = 47;

pub(super) struct SdmaQueue {
    driver: &'static Driver,
    gpu_index: usize,
    ring_base_address: u64,
    ring_size: u64,
    read_pointer_address: u64,
    read_pointer: u64,
    write_pointer: u64,
    completed_count: u64,
    is_stopped: bool,
}

enum SdmaStopReason {
    Waiting,
    UnknownCommand(u32),
    MemoryFault(BadAddress),
}

impl From<BadAddress> for SdmaStopReason {
    fn from(address: BadAddress) -> Self {
        Self::MemoryFault(address)
    }
}

/// The words of one command, or of a part of it.
#[derive(Clone, Copy)]
struct CommandWords<'a>(&'a [u32]);

impl CommandWords<'_> {
    fn extract_bits(self, word_index: usize, lowest_bit: u32, width: u32) -> u64 {
        u64::from(self.0[word_index]) >> lowest_bit & ((1 << width) - 1)
    }

    fn read_u64(self, word_index: usize) -> u64 {
        u64::from(self.0[word_index + 1]) << 32 | u64::from(self.0[word_index])
    }

    /// Decodes a base address, then an origin and two pitches in elements.
    fn decode_pitched_address(self, element_bytes: u64) -> PitchedAddress {
        let base = PitchedAddress {
            start: self.read_u64(0) + self.extract_bits(2, 0, 14) * element_bytes,
            row_pitch: (self.extract_bits(3, 13, 19) + 1) * element_bytes,
            slice_pitch: (self.extract_bits(4, 0, 28) + 1) * element_bytes,
        };
        PitchedAddress {
            start: base.get_row_address(self.extract_bits(2, 16, 14), self.extract_bits(3, 0, 11)),
            ..base
        }
    }
}

impl SdmaQueue {
    pub fn new(driver: &'static Driver, gpu_index: usize, arguments: &CreateQueueArgs) -> Self {
        Self {
            driver,
            gpu_index,
            ring_base_address: arguments.ring_base_address,
            ring_size: arguments.ring_size.into(),
            read_pointer_address: arguments.read_pointer_address,
            read_pointer: 0,
            write_pointer: 0,
            completed_count: 0,
            is_stopped: false,
        }
    }

    /// Runs the next command, which never wraps around the ring.
    fn execute_next_command(&mut self) -> Result<(), SdmaStopReason> {
        let (memory, command_address) =
            (&self.driver.memory, self.ring_base_address + self.read_pointer % self.ring_size);
        let header_word: [u32; 1] = memory.read(command_address)?;
        let header = CommandWords(&header_word);
        // SAFETY: both types are atomics, for which every bit pattern is valid.
        let (get_atomic_u32, get_atomic_u64) = unsafe {
            (
                |address| memory.get_shared_ref::<AtomicU32>(address),
                |address| memory.get_shared_ref::<AtomicU64>(address),
            )
        };
        let word_count = match (header.extract_bits(0, 0, 8), header.extract_bits(0, 8, 8)) {
            (SDMA_OP_NOP, _) => 1 + header.extract_bits(0, 16, 14),
            (SDMA_OP_COPY, SDMA_SUBOP_COPY_LINEAR) => {
                let words = CommandWords(&memory.read::<[u32; 7]>(command_address)?);
                memory.copy(
                    words.read_u64(5),
                    words.read_u64(3),
                    words.extract_bits(1, 0, 30) + 1,
                )?;
                7
            }
            (SDMA_OP_COPY, SDMA_SUBOP_COPY_LINEAR_RECT) => {
                let words = CommandWords(&memory.read::<[u32; 13]>(command_address)?);
                let element_bytes = 1 << header.extract_bits(0, 29, 3);
                let [source, destination] = [1, 6].map(|word_index| {
                    CommandWords(&words.0[word_index..]).decode_pitched_address(element_bytes)
                });
                let row_bytes = (words.extract_bits(11, 0, 14) + 1) * element_bytes;
                let size = [
                    row_bytes,
                    words.extract_bits(11, 16, 14) + 1,
                    words.extract_bits(12, 0, 11) + 1,
                ];
                memory.copy_rect(destination, source, size)?;
                13
            }
            (SDMA_OP_FENCE, _) => {
                let words = CommandWords(&memory.read::<[u32; 4]>(command_address)?);
                get_atomic_u32(words.read_u64(1))?.store(words.0[3], Ordering::Release);
                4
            }
            (SDMA_OP_TRAP, _) => {
                let event_id =
                    CommandWords(&memory.read::<[u32; 2]>(command_address)?).extract_bits(1, 0, 28);
                // A waiter that observed the signal's update may have destroyed the event.
                let _ = self.driver.events.set(event_id as u32);
                2
            }
            // A register poll is a cache flush, which has no effect here.
            (SDMA_OP_POLL_REGMEM, _) if header.extract_bits(0, 31, 1) == 0 => 6,
            (SDMA_OP_POLL_REGMEM, _)
                if header.extract_bits(0, 28, 3) == SDMA_POLL_FUNCTION_EQUAL =>
            {
                let words = CommandWords(&memory.read::<[u32; 6]>(command_address)?);
                if get_atomic_u32(words.read_u64(1))?.load(Ordering::Acquire) & words.0[4]
                    != words.0[3]
                {
                    return Err(SdmaStopReason::Waiting);
                }
                6
            }
            (SDMA_OP_ATOMIC, _) if header.extract_bits(0, 25, 7) == SDMA_ATOMIC_ADD64 => {
                let words = CommandWords(&memory.read::<[u32; 8]>(command_address)?);
                get_atomic_u64(words.read_u64(1))?.fetch_add(words.read_u64(3), Ordering::AcqRel);
                8
            }
            (SDMA_OP_TIMESTAMP, _) => {
                let words = CommandWords(&memory.read::<[u32; 3]>(command_address)?);
                get_atomic_u64(words.read_u64(1))?.store(clock::read_ticks(), Ordering::Release);
                3
            }
            _ => return Err(SdmaStopReason::UnknownCommand(header_word[0])),
        };
        self.read_pointer += 4 * word_count;
        self.completed_count += 1;
        get_atomic_u64(self.read_pointer_address)?.store(self.read_pointer, Ordering::Release);
        Ok(())
    }
}

impl QueueEngine for SdmaQueue {
    fn handle_doorbell(&mut self, doorbell: u64) {
        self.write_pointer = self.write_pointer.max(doorbell);
    }

    fn step(&mut self) -> StepResult {
        if self.is_stopped || self.read_pointer >= self.write_pointer {
            return StepResult::Idle;
        }
        match self.execute_next_command() {
            Ok(()) => return StepResult::Advanced,
            Err(SdmaStopReason::Waiting) => return StepResult::Idle,
            Err(SdmaStopReason::MemoryFault(address)) => {
                self.driver.raise_memory_fault(self.gpu_index, address)
            }
            Err(SdmaStopReason::UnknownCommand(header)) => {
                print_diagnostic(format_args!(
                    "the copy engine's command {header:#010x} is not modelled, and stops its queue"
                ));
                // An SDMA queue can report no other error. Without one, the application would hang.
                self.driver.raise_memory_fault(self.gpu_index, BadAddress(self.ring_base_address));
            }
        }
        self.is_stopped = true;
        StepResult::Idle
    }

    fn completed_count(&self) -> u64 {
        self.completed_count
    }
}
