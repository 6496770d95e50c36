//! Safe methods from intrinsics.

/// Defines a method on a proof of support, or on one of its vectors, from
/// intrinsics that touch no memory.
macro_rules! intrinsics {
    ($($(#[$doc:meta])* $vis:vis fn $name:ident($this:ident $(, $arg:ident: $type:ty)*) -> $output:ty $body:block)*) => {$(
        $(#[$doc])*
        #[inline(always)]
        $vis fn $name($this $(, $arg: $type)*) -> $output {
            // SAFETY: the receiver is such a proof, or a vector that only the proof can make, so the
            // processor has the instructions.
            unsafe { $body }
        }
    )*};
}
pub(super) use intrinsics;

#[cfg(target_arch = "x86_64")]
macro_rules! operator {
    ($vector:ident, $trait:ident, $method:ident, $intrinsic:ident) => {
        impl $trait for $vector {
            type Output = Self;
            intrinsics! {
                fn $method(self, other: Self) -> Self { Self($intrinsic(self.0, other.0)) }
            }
        }
    };
}
#[cfg(target_arch = "x86_64")]
pub(super) use operator;
