//! Relative output paths. This is a separate binary because it changes the working directory.
#![cfg(not(aqlhook_loom))]

use aqlhook::sim::Gpu;
use aqlhook::{Host, Info, Plugin, Queue, Result, Rewriter};

/// Writes its output file's path to that file.
struct PathWriter;

impl Plugin for PathWriter {
    const INFO: Info = Info::new("signer", "For tests").default_output("signed-%r.txt");

    fn new(host: &Host) -> Result<Self> {
        write!(host.output(), "{}", host.output_path().ok_or("the output is stderr")?.display());
        Ok(Self)
    }

    fn rewriter(&mut self, _: &Queue) -> Rewriter<Self> {
        Rewriter::new(|_, _| {})
    }
}

#[test]
fn default_output_resolves_against_the_working_directory() {
    let directory = tempfile::Builder::new().prefix("100%p%x").tempdir().unwrap();
    std::env::set_current_dir(&directory).unwrap();
    let gpu = Gpu::new();
    let _plugins =
        ["", "out=a%%.txt", "out=a%%.txt"].map(|options| gpu.load::<PathWriter>(options).unwrap());
    gpu.finish();
    for name in ["signed-0.txt", "a%.txt", &format!("a%.{}.txt", std::process::id())] {
        let path = std::env::current_dir().unwrap().join(name);
        assert_eq!(std::fs::read_to_string(&path).unwrap(), path.to_str().unwrap());
    }
}
