/// Declares a layer that holds candle's layer of the same name, and lends its accessors through
/// `Deref`. The listed constructors and functions are candle's, with their result wrapped.
macro_rules! wrap_layer {
    (
        $(#[$doc:meta])*
        $layer:ident in $module:ident;
        $(new $new:ident($($new_arg:ident: $new_type:ty),*);)*
        $(try_new $try:ident($($try_arg:ident: $try_type:ty),*);)*
        $(fn $function:ident($($arg:ident: $type:ty),*);)*
    ) => {
        $(#[$doc])*
        #[derive(Clone, Debug)]
        pub struct $layer(candle_nn::$module::$layer);

        impl From<candle_nn::$module::$layer> for $layer {
            fn from(layer: candle_nn::$module::$layer) -> Self {
                Self(layer)
            }
        }

        $crate::nn::wrap::wrap_layer! {
            @calls $layer in $module, 0;
            $(new $new($($new_arg: $new_type),*);)*
            $(try_new $try($($try_arg: $try_type),*);)*
            $(fn $function($($arg: $type),*);)*
        }
    };
    (
        @calls $layer:ident in $module:ident, $field:tt;
        $(new $new:ident($($new_arg:ident: $new_type:ty),*);)*
        $(try_new $try:ident($($try_arg:ident: $try_type:ty),*);)*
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
            $(
                #[doc = concat!("As [`candle_nn::", stringify!($module), "::", stringify!($layer), "::", stringify!($try), "`].")]
                pub fn $try($($try_arg: $try_type),*) -> candle_core::Result<Self> {
                    candle_nn::$module::$layer::$try($($try_arg),*).map(Self::from)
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

/// A forward of candle's own, with its graph dropped in evaluation mode.
pub(super) fn candles_forward(
    layer: &(impl candle_core::Module + Sync),
    x: &candle_core::Tensor,
) -> candle_core::Result<candle_core::Tensor> {
    super::apart(&[x], || layer.forward(x)).map(crate::param::graph::finish)
}

/// Gives wrapped layers [`candles_forward`].
macro_rules! plain_forward {
    ($($layer:ty),+) => {$(
        impl candle_core::Module for $layer {
            fn forward(&self, xs: &candle_core::Tensor) -> candle_core::Result<candle_core::Tensor> {
                $crate::nn::wrap::candles_forward(&self.0, xs)
            }
        }
    )+};
}
pub(super) use plain_forward;
