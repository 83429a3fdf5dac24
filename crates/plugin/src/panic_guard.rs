//! Catches a plugin's panics at the C interface, because a host cannot catch another library's.

use std::any::Any;
use std::panic::{AssertUnwindSafe, catch_unwind};

use crate::Result;
use crate::abi::Failure;

#[inline(always)]
pub(super) fn catch_failure(closure: impl FnOnce() -> Result) -> Failure {
    // An error's `Display` and `Drop` are the plugin's code too.
    let run =
        || closure().map_or_else(|error| create_failure(&error.to_string()), |()| std::ptr::null());
    catch_unwind(AssertUnwindSafe(run)).unwrap_or_else(convert_panic_to_failure)
}

/// Like [`catch_failure`], for a closure that returns no error.
#[inline(always)]
pub(super) fn catch_panic(closure: impl FnOnce()) -> Failure {
    catch_failure(|| {
        closure();
        Ok(())
    })
}

#[cold]
pub(super) fn convert_panic_to_failure(payload: Box<dyn Any + Send>) -> Failure {
    // Never dropped, since that could panic again.
    let payload = &*Box::leak(payload);
    let message = payload
        .downcast_ref::<String>()
        .map(String::as_str)
        .or(payload.downcast_ref::<&str>().copied());
    create_failure(
        &message.map_or("it panicked".into(), |message| format!("it panicked: {message}")),
    )
}

/// Leaks the message. The leak is bounded, because a plugin fails only once.
#[cold]
fn create_failure(cause: &str) -> Failure {
    aqlhook_abi::text::to_c_string(cause).into_raw()
}

#[cfg(test)]
mod tests {
    use std::fmt;

    use super::*;

    #[derive(Debug)]
    struct PanicOnDrop;

    impl fmt::Display for PanicOnDrop {
        fn fmt(&self, _: &mut fmt::Formatter<'_>) -> fmt::Result {
            Ok(())
        }
    }

    impl std::error::Error for PanicOnDrop {}

    impl Drop for PanicOnDrop {
        fn drop(&mut self) {
            panic!("dropped");
        }
    }

    #[test]
    fn contains_panic_from_dropping_error_or_payload() {
        assert!(!catch_failure(|| Err(PanicOnDrop.into())).is_null());
        assert!(!catch_failure(|| std::panic::panic_any(PanicOnDrop)).is_null());
    }
}
