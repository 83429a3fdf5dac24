//! A streaming reader that validates each record of a capture.

use std::io::{self, Read};

use aqlhook::aql::Kind;
use rustc_hash::FxHashMap;
use zerocopy::FromBytes;

use crate::format::{
    self, Completion, Event, MAGIC, MAJOR_VERSION, MAX_ARGUMENT_BYTES, MAX_RECORD_BYTES,
    RecordHeader, Submission,
};

const READ_BUFFER_BYTES: usize = 256 << 10;
const MAX_AGENTS: u32 = 1024;
const MAX_OPEN_QUEUES: usize = 4096;

/// An error in reading a capture. Each message continues a sentence that starts with the file name.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs, reason = "each variant's message describes it and its fields")]
pub enum Error {
    #[error("cannot be read: {0}")]
    Io(io::Error),
    #[error("is empty, not a capture")]
    Empty,
    #[error("is not a capture; `aqlhook run -p capture` creates one")]
    Foreign,
    #[error(
        "is a capture of version {major}.{minor}, and this aqlhook reads version {MAJOR_VERSION}; \
         use a newer one"
    )]
    Newer { major: u16, minor: u16 },
    #[error("is not an intact capture: the record at byte {offset} {cause}")]
    Damaged { offset: u64, cause: String },
    #[error("exceeds the limits of a replay: {0}")]
    TooLarge(String),
}

/// The cause of an [`Error::Damaged`]. Each message continues "the record at byte N".
#[derive(Debug, thiserror::Error)]
enum RecordError {
    #[error("follows the capture's end")]
    AfterEnd,
    #[error("has a damaged header")]
    HeaderCheckMismatch,
    #[error("claims {size} bytes; the limit is {MAX_RECORD_BYTES}")]
    TooLong { size: usize },
    #[error("does not match its checksum")]
    ChecksumMismatch,
    #[error("is too short for its kind")]
    TooShort,
    #[error("has more than {MAX_ARGUMENT_BYTES} argument bytes")]
    ArgumentsTooLong,
    #[error("contains a marker or an invalid packet, which plugins never receive")]
    ForbiddenPacketKind,
    #[error("completes a packet that has not been submitted")]
    UnsubmittedPacket,
    #[error("lacks the fields of its kind, {kind}")]
    MissingFields { kind: u16 },
    #[error("declares agent {index} out of order")]
    AgentOutOfOrder { index: u32 },
    #[error("declares a queue of {slot_count} slots, which is not a power of two")]
    InvalidSlotCount { slot_count: u32 },
    #[error("declares queue {number} again")]
    DuplicateQueue { number: u32 },
    #[error("opens more than {MAX_OPEN_QUEUES} queues at once")]
    TooManyQueues,
    #[error("names queue {number}, which is not open")]
    UnknownQueue { number: u32 },
    #[error("names agent {index}, which is unknown")]
    UnknownAgent { index: u32 },
}

impl RecordError {
    #[cold]
    fn at_offset(self, offset: u64) -> Error {
        Error::Damaged { offset, cause: self.to_string() }
    }
}

/// One record.
#[derive(Clone, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "each variant's text describes its fields")]
pub enum Record<'a> {
    /// A packet with its argument bytes. `number` counts its queue's packets from 0.
    Packet { number: u64, submission: Submission, arguments: &'a [u8] },
    /// The times of an earlier packet.
    Completion(Completion),
    /// Any other known record kind.
    Event(Box<Event>),
    /// A kind that is newer than this version.
    Unknown { kind: u16, size: usize },
}

/// Streams a capture. Every queue and agent in a returned record has been declared by an earlier
/// record.
pub struct Reader<R> {
    buffer: ReadBuffer<R>,
    parser: RecordParser,
    is_cut_off: bool,
}

/// `bytes[start..end]` has been read from `input` and not yet consumed.
struct ReadBuffer<R> {
    input: R,
    bytes: Vec<u8>,
    start: usize,
    end: usize,
    /// The file offset of `bytes[start]`.
    file_offset: u64,
}

/// Validates each record against the declarations of the earlier records.
#[derive(Default)]
struct RecordParser {
    agent_count: u32,
    /// The packet count of each open queue, by queue number.
    packet_counts: FxHashMap<u32, u64>,
    has_ended: bool,
}

impl<R: Read> Reader<R> {
    /// Reads the file's header. `input` needs no buffer.
    pub fn new(input: R) -> Result<Self, Error> {
        let mut buffer = ReadBuffer {
            input,
            bytes: vec![0; READ_BUFFER_BYTES],
            start: 0,
            end: 0,
            file_offset: 0,
        };
        let header_size = MAGIC.len() + size_of::<[u16; 2]>();
        buffer.fill(header_size)?;
        let after_magic = buffer.unread_bytes().strip_prefix(&MAGIC);
        match after_magic.and_then(|rest| <[u16; 2]>::read_from_prefix(rest).ok()) {
            Some(([MAJOR_VERSION, _], _)) => _ = buffer.consume(header_size),
            Some(([major, minor], _)) if major > 0 => return Err(Error::Newer { major, minor }),
            _ if buffer.unread_bytes().is_empty() => return Err(Error::Empty),
            _ => return Err(Error::Foreign),
        }
        Ok(Self { buffer, parser: RecordParser::default(), is_cut_off: false })
    }

    /// Returns the next record, or `None` after the last complete record.
    #[inline(always)]
    pub fn read(&mut self) -> Result<Option<Record<'_>>, Error> {
        let Self { buffer, parser, is_cut_off } = self;
        let offset = buffer.file_offset;

        buffer.fill(size_of::<RecordHeader>())?;
        if parser.has_ended && !buffer.unread_bytes().is_empty() {
            return Err(RecordError::AfterEnd.at_offset(offset));
        }
        let Ok((header, _)) = RecordHeader::read_from_prefix(buffer.unread_bytes()) else {
            *is_cut_off = !parser.has_ended;
            return Ok(None);
        };
        let size = header.size as usize;
        if header.check != RecordHeader::compute_check(header.size, header.kind) {
            return Err(RecordError::HeaderCheckMismatch.at_offset(offset));
        } else if size > MAX_RECORD_BYTES {
            return Err(RecordError::TooLong { size }.at_offset(offset));
        } else if !buffer.fill(size_of::<RecordHeader>() + size)? {
            *is_cut_off = true;
            return Ok(None);
        }
        let body = &buffer.consume(size_of::<RecordHeader>() + size)[size_of::<RecordHeader>()..];
        if format::compute_checksum(body) != header.checksum {
            return Err(RecordError::ChecksumMismatch.at_offset(offset));
        }
        match parser.parse_record(header.kind, body) {
            Ok(record) => Ok(Some(record)),
            Err(cause) => Err(cause.at_offset(offset)),
        }
    }

    /// Returns the file offset of the next record.
    pub fn offset(&self) -> u64 {
        self.buffer.file_offset
    }

    /// Whether the reader has reached the end of the file without a [`format::End`] record.
    pub fn is_cut_off(&self) -> bool {
        self.is_cut_off
    }
}

impl<R: Read> ReadBuffer<R> {
    #[inline]
    fn unread_bytes(&self) -> &[u8] {
        &self.bytes[self.start..self.end]
    }

    #[inline]
    fn consume(&mut self, size: usize) -> &[u8] {
        self.start += size;
        self.file_offset += size as u64;
        &self.bytes[self.start - size..self.start]
    }

    /// Buffers at least `size` unread bytes. Returns false if the file ends first.
    #[inline]
    fn fill(&mut self, size: usize) -> Result<bool, Error> {
        if self.end - self.start >= size { Ok(true) } else { self.refill(size) }
    }

    #[cold]
    fn refill(&mut self, size: usize) -> Result<bool, Error> {
        self.bytes.copy_within(self.start..self.end, 0);
        (self.start, self.end) = (0, self.end - self.start);
        self.bytes.resize(self.bytes.len().max(size), 0);
        while self.end < size {
            match self.input.read(&mut self.bytes[self.end..]) {
                Ok(0) => return Ok(false),
                Ok(count) => self.end += count,
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                Err(error) => return Err(Error::Io(error)),
            }
        }
        Ok(true)
    }
}

impl RecordParser {
    #[inline(always)]
    fn parse_record<'a>(&mut self, kind: u16, body: &'a [u8]) -> Result<Record<'a>, RecordError> {
        match kind {
            format::PACKET_KIND => {
                let (submission, rest) =
                    Submission::read_from_prefix(body).or(Err(RecordError::TooShort))?;
                let arguments =
                    rest.get(..submission.argument_size as usize).ok_or(RecordError::TooShort)?;
                if arguments.len() > MAX_ARGUMENT_BYTES {
                    return Err(RecordError::ArgumentsTooLong);
                }
                // A marker contains a function address, and an invalid packet would stall the ring.
                if matches!(submission.packet.kind(), Kind::Marker(_) | Kind::Invalid) {
                    return Err(RecordError::ForbiddenPacketKind);
                }
                let count = self.get_packet_count_mut(submission.queue)?;
                *count += 1;
                Ok(Record::Packet { number: *count - 1, submission, arguments })
            }
            format::COMPLETION_KIND => {
                let (completion, _) =
                    Completion::read_from_prefix(body).or(Err(RecordError::TooShort))?;
                if completion.packet >= *self.get_packet_count_mut(completion.queue)? {
                    return Err(RecordError::UnsubmittedPacket);
                }
                Ok(Record::Completion(completion))
            }
            _ => Ok(match self.parse_event(kind, body)? {
                Some(event) => Record::Event(event),
                None => Record::Unknown { kind, size: body.len() },
            }),
        }
    }

    #[cold]
    fn parse_event(&mut self, kind: u16, body: &[u8]) -> Result<Option<Box<Event>>, RecordError> {
        let Some(event) = Event::parse(kind, body) else { return Ok(None) };
        let event = event.map_err(|_| RecordError::MissingFields { kind })?;
        match &event {
            Event::End(_) => self.has_ended = true,
            Event::Agent(agent) if agent.index != self.agent_count || agent.index == MAX_AGENTS => {
                return Err(RecordError::AgentOutOfOrder { index: agent.index });
            }
            Event::Agent(_) => self.agent_count += 1,
            Event::Queue(queue) => {
                self.check_agent_index(queue.agent)?;
                if !queue.slots.is_power_of_two() {
                    return Err(RecordError::InvalidSlotCount { slot_count: queue.slots });
                } else if self.packet_counts.insert(queue.number, 0).is_some() {
                    return Err(RecordError::DuplicateQueue { number: queue.number });
                } else if self.packet_counts.len() > MAX_OPEN_QUEUES {
                    return Err(RecordError::TooManyQueues);
                }
            }
            Event::QueueDestroyed(destroyed) => {
                self.get_packet_count_mut(destroyed.queue)?;
                self.packet_counts.remove(&destroyed.queue);
            }
            Event::QueueError(error) => _ = self.get_packet_count_mut(error.queue)?,
            Event::MemoryFault(fault) => self.check_agent_index(fault.agent)?,
            Event::GpuReset(reset) => self.check_agent_index(reset.agent)?,
            Event::Load(load) => {
                load.agent.map_or(Ok(()), |agent| self.check_agent_index(agent))?
            }
            Event::Start(_) | Event::Unload(_) | Event::Kernel(_) => {}
        }
        Ok(Some(Box::new(event)))
    }

    #[inline]
    fn get_packet_count_mut(&mut self, number: u32) -> Result<&mut u64, RecordError> {
        self.packet_counts.get_mut(&number).ok_or(RecordError::UnknownQueue { number })
    }

    fn check_agent_index(&self, index: u32) -> Result<(), RecordError> {
        (index < self.agent_count).ok_or(RecordError::UnknownAgent { index })
    }
}
