/// Declares a layer that holds candle's layer of the same name, and lends its accessors through
/// `Deref`. `weights` lists its tensors. The listed constructors and functions are candle's, with
/// their result wrapped.
macro_rules! wrap_layer {
    (
        $(#[$doc:meta])*
        $layer:ident in $module:ident;
        weights |$own:ident| $weights:expr;
        $(new $new:ident($($new_arg:ident: $new_type:ty),*);)*
        $(fn $function:ident($($arg:ident: $type:ty),*);)*
    ) => {
        $(#[$doc])*
        #[derive(Clone, Debug)]
        pub struct $layer(candle_nn::$module::$layer, $crate::nn::derived::Sources);

        impl From<candle_nn::$module::$layer> for $layer {
            fn from($own: candle_nn::$module::$layer) -> Self {
                let sources = $crate::nn::derived::Sources::of($weights.into_iter().flatten());
                Self($own, sources)
            }
        }

        $crate::nn::wrap::wrap_layer! {
            @calls $layer in $module, 0;
            $(new $new($($new_arg: $new_type),*);)*
            $(fn $function($($arg: $type),*);)*
        }
    };
    (
        @calls $layer:ident in $module:ident, $field:tt;
        $(new $new:ident($($new_arg:ident: $new_type:ty),*);)*
        $(fn $function:ident($($arg:ident: $type:ty),*);)*
    ) => {
        impl std::ops::Deref for $layer {
            type Target = candle_nn::$module::$layer;
            fn deref(&self) -> &Self::Target {
                &self.$field
            }
        }

        impl $layer {
            $(
                #[doc = concat!("As [`candle_nn::", stringify!($module), "::", stringify!($layer), "::", stringify!($new), "`].")]
                pub fn $new($($new_arg: $new_type),*) -> Self {
                    candle_nn::$module::$layer::$new($($new_arg),*).into()
                }
            )*
        }

        $(
            #[doc = concat!("As [`candle_nn::", stringify!($module), "::", stringify!($function), "()`].")]
            pub fn $function($($arg: $type),*) -> candle_core::Result<$layer> {
                candle_nn::$module::$function($($arg),*).map($layer::from)
            }
        )*
    };
}
pub(super) use wrap_layer;

/// [`wrap_layer`] for a layer that hides its tensors. Its constructors record a
/// [`Twin`](super::twin::Twin).
macro_rules! wrap_hidden_layer {
    ($(#[$doc:meta])* $layer:ident in $module:ident) => {
        $(#[$doc])*
        ///
        /// In 16 bits it computes in F32, unless it was made `From` candle's.
        #[derive(Clone, Debug)]
        pub struct $layer(
            candle_nn::$module::$layer,
            std::sync::Arc<$crate::nn::twin::Twin<candle_nn::$module::$layer>>,
        );

        impl From<candle_nn::$module::$layer> for $layer {
            fn from(layer: candle_nn::$module::$layer) -> Self {
                Self(layer, $crate::nn::twin::Twin::unknown())
            }
        }

        $crate::nn::wrap::wrap_layer! { @calls $layer in $module, 0; }
    };
}
pub(super) use wrap_hidden_layer;
