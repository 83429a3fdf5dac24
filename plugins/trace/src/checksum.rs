//! The packet that ends each record, with the checksum of the record's other packets.
//!
//! It is a `TracePacket` with a `synchronization_marker`, a field of bytes that Perfetto skips.

/// `Trace.packet` of 9 bytes: `trusted_packet_sequence_id` 1, and a marker of 4 bytes.
pub const CHECKSUM_PREFIX: [u8; 7] = [0x0A, 9, 0x50, 1, 0xA2, 0x02, 4];
pub const CHECKSUM_PACKET_BYTES: usize = CHECKSUM_PREFIX.len() + size_of::<u32>();

/// Returns the packet that follows `record`.
#[inline]
pub fn encode_checksum_packet(record: &[u8]) -> [u8; CHECKSUM_PACKET_BYTES] {
    let mut packet = [0; _];
    let (prefix, checksum) = packet.split_at_mut(CHECKSUM_PREFIX.len());
    prefix.copy_from_slice(&CHECKSUM_PREFIX);
    checksum.copy_from_slice(&(xxhash_rust::xxh3::xxh3_64(record) as u32).to_le_bytes());
    packet
}
