//! Formats the entries' signatures as C++ types, so that a compiler can compare them with ROCr's
//! headers.

use super::*;
use crate::aql::Packet;

/// `Plain<T>::type` erases from a C type what the Rust signatures do not express: `const`, the
/// identity of an enumeration, and the contents of a struct other than a handle.
pub const CPP_TYPE_NORMALIZER: &str = "
#include <type_traits>
struct Times;
template <class T, class = void> struct Leaf {
    using type = std::conditional_t<std::is_enum_v<T>, uint32_t,
                                    std::conditional_t<std::is_class_v<T>, void, T>>;
};
template <class T> constexpr bool is_handle = sizeof(T) == 8 || sizeof(T) == 16;
template <class T> struct Leaf<T, std::enable_if_t<sizeof(T::handle) == sizeof(T) && is_handle<T>>> {
    using type = T;
};
template <class T> struct Plain : Leaf<T> {};
template <class T> using P = typename Plain<std::remove_cv_t<T>>::type;
template <class T> using Pointer = T*;
template <> struct Plain<hsa_status_t> { using type = hsa_status_t; };
template <> struct Plain<hsa_signal_condition_t> { using type = hsa_signal_condition_t; };
template <> struct Plain<hsa_queue_t> { using type = hsa_queue_t; };
template <> struct Plain<hsa_amd_profiling_dispatch_time_t> { using type = Times; };
template <> struct Plain<hsa_amd_profiling_async_copy_time_t> { using type = Times; };
template <class T> struct Plain<T*> { using type = P<T>*; };
template <class R, class... A> struct Plain<R(A...)> { using type = P<R>(P<A>...); };
";

/// Yields each entry's C++ type, in the order of [`iter_entries`].
pub fn iter_cpp_signatures() -> impl Iterator<Item = String> {
    core_table::SIGNATURES.iter().chain(amd_table::SIGNATURES).map(|get_name| get_name())
}

pub trait CppType {
    fn get_cpp_type_name() -> String;
}

macro_rules! impl_cpp_type {
    ($([$($parameter:ident),*] $type:ty => $text:expr;)*) => {$(
        impl<$($parameter: CppType),*> CppType for $type {
            fn get_cpp_type_name() -> String {
                $text.into()
            }
        }
    )*};
}
impl_cpp_type! {
    [] () => "void";
    [] c_void => "void";
    [] Packet => "void";
    [] QueueDescriptor => "void";
    [] FabricHandle => "hsa_fabric_handle_t";
    [] bool => "bool";
    [] i8 => "char";
    [] u8 => "uint8_t";
    [] u16 => "uint16_t";
    [] u32 => "uint32_t";
    [] u64 => "uint64_t";
    [] i32 => "int32_t";
    [] i64 => "int64_t";
    [] usize => "size_t";
    [] Status => "hsa_status_t";
    [] Signal => "hsa_signal_t";
    [] Condition => "hsa_signal_condition_t";
    [] HsaQueue => "hsa_queue_t";
    [] Times => "Times";
    [T] *const T => format!("Pointer<{}>", T::get_cpp_type_name());
    [T] *mut T => <*const T>::get_cpp_type_name();
    [T] Option<T> => T::get_cpp_type_name();
}

macro_rules! impl_cpp_function_type {
    ($($argument:ident)*) => {
        impl_cpp_type! {
            [R $(, $argument)*] unsafe extern "C-unwind" fn($($argument),*) -> R => format!(
                "Pointer<{}({})>", R::get_cpp_type_name(), <[String]>::join(&[$($argument::get_cpp_type_name()),*], ", ")
            );
        }
        impl_cpp_function_type!(@shorter $($argument)*);
    };
    (@shorter) => {};
    (@shorter $first:ident $($rest:ident)*) => { impl_cpp_function_type!($($rest)*); };
}
impl_cpp_function_type!(A B C D E F G H I J K);
