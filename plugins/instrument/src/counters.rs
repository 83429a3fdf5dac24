//! The sums of a kernel's probe buffers.

use std::fmt;

use aqlhook::Result;

const MAX_BAR_WIDTH: u128 = 40;

/// A counter's size in bytes.
#[derive(Clone, Copy)]
pub enum CounterWidth {
    Bits32 = 4,
    Bits64 = 8,
}

impl CounterWidth {
    pub fn from_bits(bits: i64) -> Result<Self> {
        match bits {
            32 => Ok(Self::Bits32),
            64 => Ok(Self::Bits64),
            _ => Err(format!("`bits` is {bits}; expected 32 or 64").into()),
        }
    }

    /// The counters of a probe buffer that are not zero, each with its index.
    pub fn iter_nonzero(self, probe: &[u8]) -> impl Iterator<Item = (usize, u64)> {
        // Most counters are zero, and a whole chunk is tested in a few SIMD instructions.
        const CHUNK_SIZE: usize = 128;
        let has_nonzero_byte = |chunk: &[u8]| chunk.iter().fold(0, |any, byte| any | byte) != 0;
        let chunks =
            probe.chunks(CHUNK_SIZE).enumerate().filter(move |(_, chunk)| has_nonzero_byte(chunk));
        chunks.flat_map(move |(chunk_index, chunk)| {
            let (narrow, wide) = match self {
                Self::Bits32 => (chunk.as_chunks().0, &[][..]),
                Self::Bits64 => (&[][..], chunk.as_chunks().0),
            };
            let narrow = narrow.iter().map(|&bytes| u64::from(u32::from_le_bytes(bytes)));
            let values = narrow.chain(wide.iter().map(|&bytes| u64::from_le_bytes(bytes)));
            (chunk_index * CHUNK_SIZE / self as usize..)
                .zip(values)
                .filter(|&(_, value)| value != 0)
        })
    }
}

/// `Display` draws a histogram of the sums that are not zero.
#[derive(Default)]
pub struct CounterTotals {
    pub dispatch_count: u64,
    sums: Vec<u128>,
}

impl CounterTotals {
    pub fn add_dispatch(&mut self, counters: impl Iterator<Item = (usize, u64)>) {
        self.dispatch_count += 1;
        counters.for_each(|(index, value)| {
            if self.sums.len() <= index {
                self.sums.resize(index + 1, 0);
            }
            self.sums[index] += u128::from(value);
        });
    }
}

impl fmt::Display for CounterTotals {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Some(&max_sum) = self.sums.iter().max() else { return Ok(()) };
        let (index_width, sum_width) =
            ((self.sums.len() - 1).to_string().len(), max_sum.to_string().len());
        for (index, sum) in self.sums.iter().enumerate().filter(|&(_, &sum)| sum != 0) {
            let bar = "#".repeat((sum * MAX_BAR_WIDTH).div_ceil(max_sum) as usize);
            writeln!(f, "  {index:>index_width$}  {sum:>sum_width$}  {bar}")?;
        }
        Ok(())
    }
}
