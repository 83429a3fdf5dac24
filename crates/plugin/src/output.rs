//! A plugin's output.

use std::{fmt, io};

use smallvec::SmallVec;

use crate::Host;

/// The file that `out=PATH` names, or stderr. Clone it into rewriters and callbacks.
///
/// Each `write!` or `writeln!` is atomic with respect to other threads. The framework flushes the
/// output and reports write errors itself, so writing never fails.
#[derive(Clone)]
pub struct Output(pub(super) Host);

impl Output {
    /// Makes `write!` and `writeln!` work on a shared reference, with no result to check.
    pub fn write_fmt(&self, text: fmt::Arguments<'_>) {
        self.write_text(text, false);
    }

    /// Writes `text` and flushes it, so that it survives a crash.
    pub fn write_now(&self, text: fmt::Arguments<'_>) {
        self.write_text(text, true);
    }

    fn write_text(&self, text: fmt::Arguments<'_>, should_flush: bool) {
        let mut bytes = SmallVec::<u8, 1024>::new();
        io::Write::write_fmt(&mut bytes, text)
            .expect("a `Display` implementation returned an error");
        self.write_bytes(&bytes, should_flush);
    }

    fn write_bytes(&self, bytes: &[u8], should_flush: bool) {
        // SAFETY: `self.0` retains the host, and `bytes` is a slice.
        unsafe {
            (self.0.table().write)(self.0.raw(), bytes.as_ptr().cast(), bytes.len(), should_flush)
        };
    }
}

impl io::Write for &Output {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.write_bytes(bytes, false);
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        self.write_bytes(&[], true);
        Ok(())
    }
}

impl io::Write for Output {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        (&*self).write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        (&*self).flush()
    }
}
