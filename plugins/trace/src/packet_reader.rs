//! Splits a Perfetto file into packets, and verifies the checksum of each record.

use std::io::{self, Read};

use crate::checksum::{CHECKSUM_PACKET_BYTES, CHECKSUM_PREFIX, encode_checksum_packet};
use crate::proto::PACKET_KEY;

/// Far above the longest kernel name. A larger length means that the file is corrupt.
const MAX_PACKET_BYTES: usize = 16 << 20;
const MAX_RECORD_BYTES: usize = 2 * MAX_PACKET_BYTES;
const READ_BUFFER_BYTES: usize = 256 << 10;

pub(crate) enum PacketReadResult<'a> {
    Packet(&'a [u8]),
    EndOfFile,
    /// The file ends inside a packet or a record.
    Truncated,
    Damaged,
}

pub(crate) enum ChecksumStatus {
    Intact,
    Truncated,
    Damaged,
}

pub(crate) struct TracePacketReader<R> {
    source: R,
    buffer: Vec<u8>,
    /// The index in `buffer` of the next packet.
    start: usize,
    /// The file offset of `buffer[0]`.
    buffer_offset: u64,
    /// The index in `buffer` of the first packet that no checksum has covered yet.
    record_start: usize,
    /// If false, each packet counts as a record.
    pub has_checksums: bool,
}

impl<R: Read> TracePacketReader<R> {
    pub fn new(source: R) -> Self {
        Self {
            source,
            buffer: Vec::new(),
            start: 0,
            buffer_offset: 0,
            record_start: 0,
            has_checksums: true,
        }
    }

    /// Returns the file offset of the current record. All earlier bytes are intact.
    pub fn get_record_offset(&self) -> u64 {
        self.buffer_offset + self.record_start as u64
    }

    /// Returns the bytes of the current record, and those that have been read beyond it.
    pub fn get_unverified_bytes(&self) -> &[u8] {
        &self.buffer[self.record_start..]
    }

    #[inline]
    pub fn read_packet(&mut self) -> io::Result<PacketReadResult<'_>> {
        const MAX_PREFIX_BYTES: usize = 11;
        if !self.has_checksums {
            self.record_start = self.start;
        }
        let is_last = !self.fill_buffer(MAX_PREFIX_BYTES)?;
        let Some((&key, mut rest)) = self.buffer[self.start..].split_first() else {
            return Ok(if self.record_start == self.start {
                PacketReadResult::EndOfFile
            } else {
                self.classify_end()
            });
        };
        let length = match prost::decode_length_delimiter(&mut rest) {
            _ if key != PACKET_KEY => return Ok(PacketReadResult::Damaged),
            Ok(length) if length <= MAX_PACKET_BYTES => length,
            Err(_) if is_last => return Ok(self.classify_end()),
            _ => return Ok(PacketReadResult::Damaged),
        };
        if self.start - self.record_start > MAX_RECORD_BYTES {
            return Ok(PacketReadResult::Damaged);
        }
        let prefix_length = self.buffer.len() - self.start - rest.len();
        if !self.fill_buffer(prefix_length + length)? {
            return Ok(self.classify_end());
        }
        self.start += prefix_length + length;
        Ok(PacketReadResult::Packet(&self.buffer[self.start - length..self.start]))
    }

    /// Reads the checksum that must come next, and starts a new record if it matches.
    #[inline]
    pub fn verify_record(&mut self) -> io::Result<ChecksumStatus> {
        if !self.has_checksums {
            return Ok(ChecksumStatus::Intact);
        }
        let is_complete = self.fill_buffer(CHECKSUM_PACKET_BYTES)?;
        let expected = encode_checksum_packet(&self.buffer[self.record_start..self.start]);
        let rest = &self.buffer[self.start..];
        Ok(match rest.first_chunk() {
            Some(actual) if *actual == expected => {
                self.start += CHECKSUM_PACKET_BYTES;
                self.record_start = self.start;
                ChecksumStatus::Intact
            }
            _ if !is_complete && expected.starts_with(rest) => ChecksumStatus::Truncated,
            _ => ChecksumStatus::Damaged,
        })
    }

    /// Like [`Self::verify_record`], but returns `None` if the next packet is not a checksum.
    pub fn try_verify_record(&mut self) -> io::Result<Option<ChecksumStatus>> {
        self.fill_buffer(CHECKSUM_PREFIX.len())?;
        if self.buffer[self.start..].starts_with(&CHECKSUM_PREFIX) {
            return self.verify_record().map(Some);
        }
        Ok(None)
    }

    /// A truncated file has no checksum after its last complete record. If the remaining bytes
    /// contain one, a corrupt length has extended a packet past it.
    #[cold]
    fn classify_end(&self) -> PacketReadResult<'static> {
        let mut windows = self.get_unverified_bytes().windows(CHECKSUM_PACKET_BYTES);
        match self.has_checksums && windows.any(|bytes| bytes.starts_with(&CHECKSUM_PREFIX)) {
            true => PacketReadResult::Damaged,
            false => PacketReadResult::Truncated,
        }
    }

    /// Buffers at least `count` unread bytes. Returns false if the file ends first.
    #[inline]
    fn fill_buffer(&mut self, count: usize) -> io::Result<bool> {
        if self.buffer.len() - self.start < count {
            self.buffer.drain(..self.record_start);
            self.start -= self.record_start;
            self.buffer_offset += std::mem::take(&mut self.record_start) as u64;
            self.source
                .by_ref()
                .take(count.max(READ_BUFFER_BYTES) as u64)
                .read_to_end(&mut self.buffer)?;
        }
        Ok(self.buffer.len() - self.start >= count)
    }
}
