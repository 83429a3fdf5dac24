//! Encodes and decodes the Protobuf packets of track events, which are nearly all of a trace.
//!
//! prost handles the other packets. It computes a message's size before encoding and allocates
//! while decoding, which would cost more than all the other work for a traced dispatch.

use prost::encoding::{DecodeContext, WireType, decode_key, decode_varint, skip_field};

use crate::checksum::{CHECKSUM_PACKET_BYTES, encode_checksum_packet};
use crate::proto::PACKET_KEY;
use crate::record::ARGUMENT_NAMES;

pub const SLICE_BEGIN: u64 = 1;
pub const SLICE_END: u64 = 2;
pub const INSTANT: u64 = 3;

/// Fields of `TracePacket`.
const TIMESTAMP_FIELD: u32 = 8;
const SEQUENCE_ID_FIELD: u32 = 10;
const TRACK_EVENT_FIELD: u32 = 11;
const SEQUENCE_FLAGS_FIELD: u32 = 13;
/// Fields of `TrackEvent`.
const DEBUG_ANNOTATIONS_FIELD: u32 = 4;
const TYPE_FIELD: u32 = 9;
const NAME_IID_FIELD: u32 = 10;
const TRACK_UUID_FIELD: u32 = 11;
const FLOW_IDS_FIELD: u32 = 47;
const TERMINATING_FLOW_IDS_FIELD: u32 = 48;
/// Fields of `DebugAnnotation`: the name, and the value field for each of [`ARGUMENT_NAMES`].
const ANNOTATION_NAME_IID_FIELD: u32 = 1;
const ARGUMENT_VALUE_FIELDS: [u32; ARGUMENT_NAMES.len()] = [
    STRING_VALUE_IID_FIELD,
    STRING_VALUE_IID_FIELD,
    UINT_VALUE_FIELD,
    UINT_VALUE_FIELD,
    UINT_VALUE_FIELD,
    UINT_VALUE_FIELD,
    INT_VALUE_FIELD,
];
const UINT_VALUE_FIELD: u32 = 3;
const INT_VALUE_FIELD: u32 = 4;
const STRING_VALUE_IID_FIELD: u32 = 17;

/// An id of 0 means that the field is absent.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct TrackEvent {
    pub timestamp: u64,
    pub kind: u64,
    pub name_iid: u64,
    pub track_uuid: u64,
    pub flow_id: u64,
    pub terminating_flow_id: u64,
    /// In the order of [`ARGUMENT_NAMES`].
    pub arguments: [Option<u64>; ARGUMENT_NAMES.len()],
}

/// A buffer for the events of one dispatch.
pub struct EventBuffer([u8; 512]);

impl Default for EventBuffer {
    fn default() -> Self {
        Self([0; _])
    }
}

/// Encodes events into an [`EventBuffer`].
pub struct EventEncoder<'a> {
    buffer: &'a mut EventBuffer,
    position: usize,
    sequence_id: u32,
}

impl<'a> EventEncoder<'a> {
    #[inline(always)]
    pub fn new(buffer: &'a mut EventBuffer, sequence_id: u32) -> Self {
        Self { buffer, position: 0, sequence_id }
    }

    #[inline(always)]
    fn into_bytes(self) -> &'a [u8] {
        &self.buffer.0[..self.position]
    }

    /// Appends the checksum of the encoded events, and returns the complete record.
    #[inline(always)]
    pub fn into_record(mut self) -> &'a [u8] {
        let (events, rest) = self.buffer.0.split_at_mut(self.position);
        rest[..CHECKSUM_PACKET_BYTES].copy_from_slice(&encode_checksum_packet(events));
        self.position += CHECKSUM_PACKET_BYTES;
        self.into_bytes()
    }

    #[inline(always)]
    pub fn write_event(&mut self, event: TrackEvent) {
        let packet = self.begin_message(u32::from(PACKET_KEY >> 3));
        self.write_varint_field(TIMESTAMP_FIELD, event.timestamp);
        self.write_varint_field(SEQUENCE_ID_FIELD, self.sequence_id.into());
        let track_event = self.begin_message(TRACK_EVENT_FIELD);
        // Unrolled, so that each argument's keys are constants and an absent argument costs
        // nothing.
        self.write_argument::<0>(&event);
        self.write_argument::<1>(&event);
        self.write_argument::<2>(&event);
        self.write_argument::<3>(&event);
        self.write_argument::<4>(&event);
        self.write_argument::<5>(&event);
        self.write_argument::<6>(&event);
        self.write_varint_field(TYPE_FIELD, event.kind);
        if event.name_iid != 0 {
            self.write_varint_field(NAME_IID_FIELD, event.name_iid);
        }
        self.write_varint_field(TRACK_UUID_FIELD, event.track_uuid);
        for (field, flow) in [
            (FLOW_IDS_FIELD, event.flow_id),
            (TERMINATING_FLOW_IDS_FIELD, event.terminating_flow_id),
        ] {
            if flow != 0 {
                self.write_key(field, WireType::SixtyFourBit);
                self.write_word(flow, 8);
            }
        }
        self.end_message(track_event);
        if event.name_iid != 0 {
            self.write_varint_field(
                SEQUENCE_FLAGS_FIELD,
                crate::proto::NEEDS_INCREMENTAL_STATE.into(),
            );
        }
        self.end_message(packet);
    }

    #[inline(always)]
    fn write_argument<const INDEX: usize>(&mut self, event: &TrackEvent) {
        if let Some(value) = event.arguments[INDEX] {
            let annotation = self.begin_message(DEBUG_ANNOTATIONS_FIELD);
            self.write_varint_field(ANNOTATION_NAME_IID_FIELD, INDEX as u64 + 1);
            self.write_varint_field(ARGUMENT_VALUE_FIELDS[INDEX], value);
            self.end_message(annotation);
        }
    }

    /// Stores all 8 bytes of `word`, and advances `position` by `count`.
    #[inline(always)]
    fn write_word(&mut self, word: u64, count: usize) {
        self.buffer.0[self.position..][..8].copy_from_slice(&word.to_le_bytes());
        self.position += count;
    }

    #[inline(always)]
    fn write_varint(&mut self, mut value: u64) {
        const CONTINUATION_BITS: u64 = 0x8080_8080_8080_8080;
        let spread_septets = |value: u64| {
            let halves = value & 0xFFF_FFFF | (value & 0xFF_FFFF_F000_0000) << 4;
            let quarters = halves & 0x3FFF_0000_3FFF | (halves & 0xFFF_C000_0FFF_C000) << 2;
            quarters & 0x7F_007F_007F_007F | (quarters & 0x3F80_3F80_3F80_3F80) << 1
        };
        if value < 0x80 {
            return self.write_word(value, 1);
        }
        if value >> 56 != 0 {
            self.write_word(spread_septets(value) | CONTINUATION_BITS, 8);
            value >>= 56;
        }
        let last_byte_index = value.ilog2() as usize / 7;
        self.write_word(
            spread_septets(value) | CONTINUATION_BITS & ((1 << (8 * last_byte_index)) - 1),
            last_byte_index + 1,
        );
    }

    #[inline(always)]
    fn write_key(&mut self, field: u32, wire_type: WireType) {
        self.write_varint(u64::from(field << 3 | wire_type as u32));
    }

    #[inline(always)]
    fn write_varint_field(&mut self, field: u32, value: u64) {
        self.write_key(field, WireType::Varint);
        self.write_varint(value);
    }

    /// Begins a message, and returns the offset of its body.
    #[inline(always)]
    fn begin_message(&mut self, field: u32) -> usize {
        self.write_key(field, WireType::LengthDelimited);
        self.position += 1;
        self.position
    }

    /// Patches the message's length. One byte is enough unless most of the event's values are
    /// large.
    #[inline(always)]
    fn end_message(&mut self, body_offset: usize) {
        let length = self.position - body_offset;
        self.buffer.0[body_offset - 1] = length as u8;
        if length >= 0x80 {
            std::hint::cold_path();
            self.buffer.0.copy_within(body_offset..self.position, body_offset + 1);
            (self.buffer.0[body_offset], self.position) = (1, self.position + 1);
        }
    }
}

enum FieldValue<'a> {
    Number(u64),
    Message(&'a [u8]),
}

/// Calls `visit` for each field. Returns `None` if the message is malformed or `visit` returns
/// `None`.
#[inline(always)]
fn for_each_field<'a>(
    mut bytes: &'a [u8],
    mut visit: impl FnMut(u32, FieldValue<'a>) -> Option<()>,
) -> Option<()> {
    while !bytes.is_empty() {
        match decode_key(&mut bytes).ok()? {
            (field, WireType::Varint) => {
                visit(field, FieldValue::Number(decode_varint(&mut bytes).ok()?))
            }
            (field, WireType::SixtyFourBit) => visit(
                field,
                FieldValue::Number(u64::from_le_bytes(*bytes.split_off(..8)?.as_array()?)),
            ),
            (field, WireType::LengthDelimited) => {
                let length = decode_varint(&mut bytes).ok()?;
                visit(field, FieldValue::Message(bytes.split_off(..length as usize)?))
            }
            (field, other) => skip_field(other, field, &mut bytes, DecodeContext::default()).ok(),
        }?;
    }
    Some(())
}

impl TrackEvent {
    /// Replaces `self` with the event in `packet`; `kind` is 0 if there is no event. Returns
    /// whether `packet` contains another message, or `None` if it is malformed.
    #[inline]
    pub fn decode_packet(&mut self, packet: &[u8]) -> Option<bool> {
        *self = Self::default();
        let mut has_other_messages = false;
        for_each_field(packet, |field, value| {
            match (field, value) {
                (TIMESTAMP_FIELD, FieldValue::Number(time)) => self.timestamp = time,
                (TRACK_EVENT_FIELD, FieldValue::Message(event)) => {
                    self.decode_track_event(event)?
                }
                (_, value) => has_other_messages |= matches!(value, FieldValue::Message(_)),
            }
            Some(())
        })?;
        Some(has_other_messages)
    }

    #[inline(always)]
    fn decode_track_event(&mut self, event: &[u8]) -> Option<()> {
        for_each_field(event, |field, value| {
            match (field, value) {
                (DEBUG_ANNOTATIONS_FIELD, FieldValue::Message(annotation)) => {
                    self.decode_annotation(annotation)?
                }
                (TYPE_FIELD, FieldValue::Number(kind)) => self.kind = kind,
                (NAME_IID_FIELD, FieldValue::Number(name)) => self.name_iid = name,
                (TRACK_UUID_FIELD, FieldValue::Number(track)) => self.track_uuid = track,
                (FLOW_IDS_FIELD, FieldValue::Number(flow)) => self.flow_id = flow,
                (TERMINATING_FLOW_IDS_FIELD, FieldValue::Number(flow)) => {
                    self.terminating_flow_id = flow
                }
                _ => {}
            }
            Some(())
        })
    }

    #[inline(always)]
    fn decode_annotation(&mut self, annotation: &[u8]) -> Option<()> {
        let (mut name, mut number) = (0, None);
        for_each_field(annotation, |field, value| {
            match (field, value) {
                (ANNOTATION_NAME_IID_FIELD, FieldValue::Number(id)) => name = id as usize,
                (
                    UINT_VALUE_FIELD | INT_VALUE_FIELD | STRING_VALUE_IID_FIELD,
                    FieldValue::Number(value),
                ) => number = Some(value),
                _ => {}
            }
            Some(())
        })?;
        if let Some(argument) = self.arguments.get_mut(name.wrapping_sub(1)) {
            *argument = number;
        }
        Some(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn varints_of_every_length_match_prost_and_round_trip() {
        for value in
            (0..64).flat_map(|bit| [1 << bit, u64::MAX >> bit, 0x9E37_79B9_7F4A_7C15 >> bit])
        {
            let (mut buffer, mut expected) = (EventBuffer::default(), Vec::new());
            let mut encoder = EventEncoder::new(&mut buffer, 1);
            encoder.write_varint(value);
            prost::encoding::encode_varint(value, &mut expected);
            assert_eq!(encoder.into_bytes(), expected);

            let arguments = [Some(value); _];
            let event = TrackEvent {
                timestamp: value,
                kind: value,
                name_iid: value,
                track_uuid: value,
                flow_id: value,
                terminating_flow_id: value,
                arguments,
            };
            let mut encoder = EventEncoder::new(&mut buffer, u32::MAX);
            encoder.write_event(event);
            let (mut packet, mut decoded) = (&encoder.into_bytes()[1..], TrackEvent::default());
            assert_eq!(decode_varint(&mut packet), Ok(packet.len() as u64));
            assert_eq!((decoded.decode_packet(packet), decoded), (Some(false), event));
        }
    }
}
