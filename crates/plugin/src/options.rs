//! The types that an option can be read as.

use std::path::PathBuf;
use std::time::Duration;

/// A type that an option can be read as.
pub trait FromOption: Sized {
    /// Converts the option's `text`, or its parsed value `number` if the option is numeric.
    fn from_option(text: &str, number: i64) -> Option<Self>;

    /// The value when the option was not given and has no default.
    fn absent() -> Option<Self> {
        None
    }
}

impl<T: FromOption> FromOption for Option<T> {
    fn from_option(text: &str, number: i64) -> Option<Self> {
        T::from_option(text, number).map(Some)
    }

    fn absent() -> Option<Self> {
        Some(None)
    }
}

macro_rules! impl_from_option {
    ($($($type:ty),+ => |$text:pat_param, $number:pat_param| $convert:expr;)*) => {$($(
        impl FromOption for $type {
            fn from_option($text: &str, $number: i64) -> Option<Self> {
                $convert
            }
        }
    )+)*};
}
impl_from_option! {
    String, PathBuf => |text, _| Some(text.into());
    regex::Regex => |text, _| text.parse().ok();
    bool => |_, number| Some(number != 0);
    Duration => |_, number| number.try_into().ok().map(Duration::from_nanos);
    i64 => |_, number| Some(number);
    u8, u16, u32, u64, usize, i32 => |_, number| number.try_into().ok();
}
