//! Key-value caches that do not cut the graph.
//!
//! candle's caches hold values only. These pass the gradient through for the first `append` after
//! a reset, which is all that a training forward does. Backward through a later one is an error,
//! because it could not reach the earlier tokens.

use std::ops::{Deref, DerefMut};

use candle_core::{Result, Tensor};
use candle_nn::kv_cache as theirs;
pub use candle_nn::kv_cache::*;

use crate::param::graph::{refuse_backward, tracks};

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

macro_rules! append_pair {
    ($($name:ident),+) => {$(
        impl $name {
            /// Adds tokens, and returns the keys and values to attend to.
            pub fn append(&mut self, k: &Tensor, v: &Tensor) -> Result<(Tensor, Tensor)> {
                let was_empty = self.cache.current_seq_len() == 0;
                let (keys, values) = self.cache.append(&k.detach(), &v.detach())?;
                let (keys, values) = (reconnect(was_empty, k, keys)?, reconnect(was_empty, v, values)?);
                self.remember(&[&keys, &values]);
                Ok((keys, values))
            }
        }
    )+};
}

macro_rules! read {
    ($name:ident: $($method:ident = $index:literal),+) => {
        impl $name {$(
            /// What the cache holds, with the graph of the latest `append`.
            pub fn $method(&self) -> Result<Option<Tensor>> {
                let cached = self.cache.$method()?;
                let tracked = self.tracked.get($index);
                match (tracked, cached) {
                    (Some(tracked), Some(cached)) if tracked.shape() != cached.shape() => {
                        reconnect(false, tracked, cached).map(Some)
                    }
                    (tracked, cached) => Ok(tracked.cloned().or(cached)),
                }
            }
        )+}
    };
}

cache!(Cache(dim, max_seq_len));
cache!(KvCache(dim, max_seq_len));
cache!(RotatingCache(dim, max_seq_len));
cache!(RotatingKvCache(dim, max_seq_len));
cache!(ConcatKvCache(dim));
cache!(InterleavedKvCache(head_dim));
append_pair!(KvCache, RotatingKvCache, ConcatKvCache);
read!(Cache: current_data = 0);
read!(RotatingCache: current_data = 0);
read!(KvCache: k = 0, v = 1);
read!(RotatingKvCache: k = 0, v = 1);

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
