//! Each target writes its own first inputs, so that they follow the formats as those change.

/// libFuzzer reads the corpus after this has run.
pub fn write_seeds(seeds: impl IntoIterator<Item = impl AsRef<[u8]>>) {
    let corpus = concat!(env!("CARGO_MANIFEST_DIR"), "/corpus/", env!("CARGO_BIN_NAME"));
    std::fs::create_dir_all(corpus).unwrap();
    for (number, seed) in seeds.into_iter().enumerate() {
        std::fs::write(format!("{corpus}/seed-{number}"), seed).unwrap();
    }
}
