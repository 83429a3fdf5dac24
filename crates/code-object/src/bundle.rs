//! Clang's offload bundles, which contain one code object for each target.
//!
//! A bundle is the magic string, an entry count, and then the offset, size, name length and name of
//! each entry. All integers are 64-bit little-endian.

const MAGIC: &[u8] = b"__CLANG_OFFLOAD_BUNDLE__";
const COMPRESSED_MAGIC: &[u8] = b"CCOB";

/// Why the entries of a bundle cannot be read.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum BundleError {
    /// Compressed bundles are not supported.
    #[error("the offload bundle is compressed; compile it with --no-offload-compress")]
    Compressed,
    /// The file ends inside the entry table.
    #[error("the offload bundle is corrupt: its entry table is truncated")]
    TruncatedEntryTable,
    /// An entry extends past the end of the file.
    #[error(
        "the offload bundle is corrupt: its entry of {size} bytes at offset {offset} is out of bounds"
    )]
    EntryOutOfBounds {
        /// The entry's offset in the file.
        offset: usize,
        /// The entry's size in bytes.
        size: usize,
    },
    /// The sizes of the entries add up to more than the size of the file.
    #[error("the offload bundle is corrupt: its entries overlap")]
    OverlappingEntries,
}

/// Returns the entries of `file` if it is a bundle, and otherwise `file` as the only entry.
///
/// An entry need not be a code object: clang adds an empty one for the host.
pub fn split_entries(file: &[u8]) -> Result<Vec<&[u8]>, BundleError> {
    if file.starts_with(COMPRESSED_MAGIC) {
        return Err(BundleError::Compressed);
    }
    let Some(mut table) = file.strip_prefix(MAGIC) else { return Ok(vec![file]) };
    let (mut entries, mut total_size) = (Vec::new(), 0);
    for _ in 0..take_integer(&mut table)? {
        let offset = take_integer(&mut table)?;
        let size = take_integer(&mut table)?;
        let name_length = take_integer(&mut table)?;
        table.split_off(..name_length).ok_or(BundleError::TruncatedEntryTable)?;
        let entry = file.get(offset..).and_then(|rest| rest.get(..size));
        entries.push(entry.ok_or(BundleError::EntryOutOfBounds { offset, size })?);
        // Callers copy each entry, so overlapping entries could exhaust memory.
        total_size += size;
        if total_size > file.len() {
            return Err(BundleError::OverlappingEntries);
        }
    }
    Ok(entries)
}

fn take_integer(table: &mut &[u8]) -> Result<usize, BundleError> {
    let (bytes, rest) = table.split_first_chunk().ok_or(BundleError::TruncatedEntryTable)?;
    *table = rest;
    Ok(u64::from_le_bytes(*bytes) as usize)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A bundle with these `[offset, size]` entries, padded to 256 bytes.
    fn build_bundle(entries: &[[u64; 2]]) -> Vec<u8> {
        let mut file = [MAGIC, &(entries.len() as u64).to_le_bytes()].concat();
        for &[offset, size] in entries {
            file.extend([offset, size, 3].map(u64::to_le_bytes).as_flattened());
            file.extend(b"hip");
        }
        file.resize(256, 7);
        file
    }

    #[test]
    fn splits_a_bundle_and_returns_another_file_whole() {
        let file = build_bundle(&[[128, 0], [254, 2]]);
        assert_eq!(split_entries(&file), Ok(vec![&[][..], &[7, 7]]));
        assert_eq!(split_entries(b"\x7fELF"), Ok(vec![&b"\x7fELF"[..]]));
    }

    #[test]
    fn reports_the_cause_of_each_error() {
        for (file, expected) in [
            (b"CCOB".to_vec(), BundleError::Compressed),
            (build_bundle(&[[0, 0]])[..58].to_vec(), BundleError::TruncatedEntryTable),
            (build_bundle(&[[255, 2]]), BundleError::EntryOutOfBounds { offset: 255, size: 2 }),
            (build_bundle(&[[0, 200], [0, 200]]), BundleError::OverlappingEntries),
        ] {
            assert_eq!(split_entries(&file), Err(expected));
        }
    }
}
