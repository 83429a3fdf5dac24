//! The values that a kernel is launched with.

use bytemuck::NoUninit;

/// A tuple of up to 16 plain values, one for each argument. A pointer is a `u64`.
///
/// Where the types are known only at run time, pass a slice with the bytes of each argument.
pub trait Arguments {
    /// The bytes of each argument.
    fn bytes(&self) -> impl AsRef<[&[u8]]>;
}

impl Arguments for &[&[u8]] {
    fn bytes(&self) -> impl AsRef<[&[u8]]> {
        *self
    }
}

macro_rules! impl_arguments_for_tuples {
    ($($type:ident)*) => {
        impl<$($type: NoUninit),*> Arguments for ($($type,)*) {
            #[inline]
            #[allow(non_snake_case)]
            fn bytes(&self) -> impl AsRef<[&[u8]]> {
                let ($($type,)*) = self;
                let values: [&[u8]; _] = [$(bytemuck::bytes_of($type)),*];
                values
            }
        }
        impl_arguments_for_tuples!(@shorter $($type)*);
    };
    (@shorter) => {};
    (@shorter $first:ident $($rest:ident)*) => { impl_arguments_for_tuples!($($rest)*); };
}
impl_arguments_for_tuples!(A B C D E F G H I J K L M N O P);
