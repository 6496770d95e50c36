//! Key-value caches that do not cut the graph.
//!
//! candle's caches hold values only. These pass the gradient through for the first `append` after
//! a reset, which is all that a training forward does. Backward through a later one is an error,
//! because it could not reach the earlier tokens.

mod scattered;

use std::ops::{Deref, DerefMut};

use candle_core::{Result, Tensor};
use candle_nn::kv_cache as theirs;
pub use candle_nn::kv_cache::*;
pub use scattered::{ScatteredCacheBuilder, ScatteredKvCache};

use crate::autograd::graph::{refuse_backward, tracks};

/// What an `append` of `new` returns, given what candle's cache made of it.
fn reconnect(was_empty: bool, new: &Tensor, cached: Tensor) -> Result<Tensor> {
    if was_empty && tracks(new) && new.shape() == cached.shape() {
        return new.contiguous();
    }
    let advice = "clear the model's cache before each training forward";
    refuse_backward("a key-value cache that holds earlier tokens", advice, &[new], cached)
}

macro_rules! cache {
    ($name:ident($($arg:ident),+)) => {
        #[doc = concat!("As [`candle_nn::kv_cache::", stringify!($name), "`].")]
        #[derive(Clone, Debug)]
        pub struct $name {
            cache: theirs::$name,
            /// The result of the latest `append`, if it needs a gradient.
            tracked: Vec<Tensor>,
        }

        impl $name {
            /// An empty cache.
            pub fn new($($arg: usize),+) -> Self {
                Self { cache: theirs::$name::new($($arg),+), tracked: Vec::new() }
            }

            fn remember(&mut self, outputs: &[&Tensor]) {
                let needed = outputs.iter().any(|output| tracks(output));
                self.tracked = outputs.iter().filter(|_| needed).map(|&output| output.clone()).collect();
            }
        }

        impl Deref for $name {
            type Target = theirs::$name;
            fn deref(&self) -> &Self::Target {
                &self.cache
            }
        }

        impl DerefMut for $name {
            fn deref_mut(&mut self) -> &mut Self::Target {
                self.tracked.clear();
                &mut self.cache
            }
        }
    };
}

macro_rules! current_data {
    ($($name:ident),+) => {$(
        impl $name {
            /// What the cache holds, with the graph of the latest `append`.
            pub fn current_data(&self) -> Result<Option<Tensor>> {
                match (self.tracked.first(), self.cache.current_data()?) {
                    (Some(tracked), Some(cached)) if tracked.shape() != cached.shape() => {
                        reconnect(false, tracked, cached).map(Some)
                    }
                    (tracked, cached) => Ok(tracked.cloned().or(cached)),
                }
            }
        }
    )+};
}

/// Two caches that always have the same length, which `Deref` takes from the first.
macro_rules! pair {
    ($name:ident of $one:ident) => {
        #[doc = concat!("As [`candle_nn::kv_cache::", stringify!($name), "`].")]
        #[derive(Clone, Debug)]
        pub struct $name([$one; 2]);

        impl $name {
            /// An empty cache.
            pub fn new(dim: usize, max_seq_len: usize) -> Self {
                Self([(); 2].map(|()| $one::new(dim, max_seq_len)))
            }

            /// Empties the cache.
            pub fn reset(&mut self) {
                self.0.iter_mut().for_each(|cache| cache.reset());
            }

            pair!(@half $one, 0, k, k_cache, k_cache_mut, "keys");
            pair!(@half $one, 1, v, v_cache, v_cache_mut, "values");
        }

        impl Deref for $name {
            type Target = $one;
            fn deref(&self) -> &$one {
                &self.0[0]
            }
        }
    };
    (@half $one:ident, $index:literal, $data:ident, $get:ident, $get_mut:ident, $what:literal) => {
        #[doc = concat!("The ", $what, ".")]
        pub fn $data(&self) -> Result<Option<Tensor>> {
            self.0[$index].current_data()
        }

        #[doc = concat!("The cache of the ", $what, ".")]
        pub fn $get(&self) -> &$one {
            &self.0[$index]
        }

        #[doc = concat!("The cache of the ", $what, ".")]
        pub fn $get_mut(&mut self) -> &mut $one {
            &mut self.0[$index]
        }
    };
}

cache!(Cache(dim, max_seq_len));
cache!(RotatingCache(dim, max_seq_len));
cache!(ConcatKvCache(dim));
cache!(InterleavedKvCache(head_dim));
current_data!(Cache, RotatingCache);
pair!(KvCache of Cache);
pair!(RotatingKvCache of RotatingCache);

impl KvCache {
    /// Adds tokens, and returns the keys and values to attend to.
    pub fn append(&mut self, k: &Tensor, v: &Tensor) -> Result<(Tensor, Tensor)> {
        self.0[0].append(k)?;
        self.0[1].append(v)?;
        Ok((self.k()?.unwrap_or_else(|| k.clone()), self.v()?.unwrap_or_else(|| v.clone())))
    }
}

impl RotatingKvCache {
    /// Adds tokens, and returns the keys and values to attend to.
    pub fn append(&mut self, k: &Tensor, v: &Tensor) -> Result<(Tensor, Tensor)> {
        Ok((self.0[0].append(k)?, self.0[1].append(v)?))
    }
}

impl Cache {
    /// Adds tokens.
    pub fn append(&mut self, src: &Tensor) -> Result<()> {
        let was_empty = self.cache.current_seq_len() == 0;
        self.cache.append(&src.detach())?;
        if let Some(cached) = self.cache.current_data()? {
            self.remember(&[&reconnect(was_empty, src, cached)?]);
        }
        Ok(())
    }
}

impl RotatingCache {
    /// Adds tokens, and returns those to attend to.
    pub fn append(&mut self, src: &Tensor) -> Result<Tensor> {
        let was_empty = self.cache.current_seq_len() == 0;
        let output = reconnect(was_empty, src, self.cache.append(&src.detach())?)?;
        self.remember(&[&output]);
        Ok(output)
    }
}

impl ConcatKvCache {
    /// Adds tokens, and returns the keys and values to attend to.
    pub fn append(&mut self, k: &Tensor, v: &Tensor) -> Result<(Tensor, Tensor)> {
        let was_empty = self.cache.is_empty();
        let (keys, values) = self.cache.append(k, v)?;
        let (keys, values) = (reconnect(was_empty, k, keys)?, reconnect(was_empty, v, values)?);
        self.remember(&[&keys, &values]);
        Ok((keys, values))
    }

    /// The keys, with the graph of the latest `append`.
    pub fn k(&self) -> Option<&Tensor> {
        self.tracked.first().or(self.cache.k())
    }

    /// The values, with the graph of the latest `append`.
    pub fn v(&self) -> Option<&Tensor> {
        self.tracked.get(1).or(self.cache.v())
    }

    /// The keys and the values.
    pub fn into_inner(self) -> Option<(Tensor, Tensor)> {
        self.k().cloned().zip(self.v().cloned())
    }
}

impl InterleavedKvCache {
    /// Adds tokens, and returns `[tokens, heads, keys then values]`.
    pub fn append(&mut self, k: &Tensor, v: &Tensor) -> Result<Tensor> {
        let was_empty = self.cache.is_empty();
        let mut output = self.cache.append(k, v)?;
        if tracks(k) || tracks(v) {
            output = reconnect(
                was_empty,
                &Tensor::cat(&[k, v], 3)?.squeeze(0)?.transpose(0, 1)?,
                output,
            )?;
        }
        self.remember(&[&output]);
        Ok(output)
    }

    /// What the cache holds, with the graph of the latest `append`.
    pub fn kv(&self) -> Option<&Tensor> {
        self.tracked.first().or(self.cache.kv())
    }
}
