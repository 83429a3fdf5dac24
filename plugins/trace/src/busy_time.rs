//! Computes the time during which a GPU ran at least one kernel.

use std::cmp::Reverse;
use std::collections::binary_heap::{BinaryHeap, PeekMut};
use std::fs::File;
use std::io::{self, Seek, Write};
use std::os::unix::fs::FileExt;

use prost::encoding::{decode_varint, encode_varint};

/// The number of intervals that are sorted and spilled together.
const INTERVALS_PER_CHUNK: usize = 8192;

/// A temporary file for the intervals that do not fit in memory. An idle gap takes a few bytes.
#[derive(Default)]
pub struct Spill(Option<File>);

/// The union of intervals that are added in any order. The final merge keeps in memory only the
/// chunks that overlap in time, which is one or two for each process that used the GPU.
#[derive(Default)]
pub struct BusyTime {
    buffered_intervals: Vec<(u64, u64)>,
    /// Each chunk's first start time, offset in the spill file, and size in bytes.
    spilled_chunks: Vec<(u64, u64, usize)>,
}

/// A read position in a chunk. An interval is encoded as two varints: the delta from the previous
/// start, and the length.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct ChunkCursor {
    start: u64,
    offset: usize,
    bytes: Vec<u8>,
}

impl ChunkCursor {
    fn new(bytes: Vec<u8>) -> Option<Reverse<Self>> {
        let mut cursor = Self { start: 0, offset: 0, bytes };
        cursor.start = cursor.read_varint()?;
        Some(Reverse(cursor))
    }

    #[inline]
    fn read_varint(&mut self) -> Option<u64> {
        let mut rest = &self.bytes[self.offset..];
        let number = decode_varint(&mut rest).ok()?;
        self.offset = self.bytes.len() - rest.len();
        Some(number)
    }
}

impl BusyTime {
    /// Adds the interval from `start` to `end`.
    #[inline]
    pub fn add(&mut self, start: u64, end: u64, spill: &mut Spill) -> io::Result<()> {
        match self.buffered_intervals.last_mut() {
            Some((last_start, last_end)) if (*last_start..=*last_end).contains(&start) => {
                *last_end = end.max(*last_end)
            }
            _ => self.buffered_intervals.push((start, end)),
        }
        if self.buffered_intervals.len() == INTERVALS_PER_CHUNK {
            self.spill_chunk(spill)
        } else {
            Ok(())
        }
    }

    #[cold]
    fn spill_chunk(&mut self, spill: &mut Spill) -> io::Result<()> {
        let file = match &mut spill.0 {
            Some(file) => file,
            none => none.insert(tempfile::tempfile()?),
        };
        self.buffered_intervals.sort_unstable();
        let (first_start, bytes) = (self.buffered_intervals[0].0, self.encode_buffered_intervals());
        self.spilled_chunks.push((first_start, file.stream_position()?, bytes.len()));
        file.write_all(&bytes)
    }

    fn encode_buffered_intervals(&mut self) -> Vec<u8> {
        let (mut bytes, mut previous_start) = (Vec::new(), 0);
        for (start, end) in self.buffered_intervals.drain(..) {
            encode_varint(start - std::mem::replace(&mut previous_start, start), &mut bytes);
            encode_varint(end.saturating_sub(start), &mut bytes);
        }
        bytes
    }

    /// Returns the busy time, and the time from the first start to the last end.
    pub fn busy_and_span(mut self, spill: &Spill) -> io::Result<(u64, u64)> {
        self.buffered_intervals.sort_unstable();
        self.spilled_chunks.sort_unstable_by_key(|&chunk| Reverse(chunk));
        let mut cursors = BinaryHeap::from_iter(ChunkCursor::new(self.encode_buffered_intervals()));
        let (mut first_start, mut busy_time, mut covered_until) = (None, 0, 0);
        loop {
            let next_start = cursors.peek().map_or(u64::MAX, |next| next.0.start);
            let due_chunk = self.spilled_chunks.pop_if(|(start, ..)| *start <= next_start);
            if let Some(((_, offset, size), file)) = due_chunk.zip(spill.0.as_ref()) {
                let mut bytes = vec![0; size];
                file.read_exact_at(&mut bytes, offset)?;
                cursors.extend(ChunkCursor::new(bytes));
                continue;
            }
            let Some(mut next) = cursors.peek_mut() else { break };
            let end = next_start + next.0.read_varint().ok_or(io::ErrorKind::UnexpectedEof)?;
            first_start = first_start.or(Some(next_start));
            busy_time += end.saturating_sub(next_start.max(covered_until));
            covered_until = covered_until.max(end);
            match next.0.read_varint() {
                Some(start_delta) => next.0.start += start_delta,
                None => drop(PeekMut::pop(next)),
            }
        }
        Ok((busy_time, covered_until - first_start.unwrap_or(0)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn overlapping_intervals_count_once_across_chunks() {
        let (mut spill, mut time) = (Spill::default(), BusyTime::default());
        let periods = 5 * INTERVALS_PER_CHUNK as u64 + 7;
        // In each period of 100, these cover 10..40 and 50..60.
        for (from, to) in [(20, 40), (50, 60), (10, 30)] {
            for period in 0..periods {
                time.add(period * 100 + from, period * 100 + to, &mut spill).unwrap();
            }
        }
        // This interval is added last, and covers the first hundred periods.
        time.add(0, 10_000, &mut spill).unwrap();
        assert!(time.buffered_intervals.capacity() <= INTERVALS_PER_CHUNK);
        assert_eq!(time.busy_and_span(&spill).unwrap(), (periods * 40 + 6000, periods * 100 - 40));
    }
}
