//! Whether a tensor has a second use, whose gradient candle's upsampling overwrites.

use std::collections::HashSet;

use candle_core::Tensor;

use super::suspects::{Suspect, values_of};
use crate::error::Result;

/// Whether backward, which goes through the sorted `nodes` in order, comes to another use of the suspect's
/// input before it comes to the suspect.
pub(super) fn is_overwritten(nodes: &[&Tensor], suspect: &Suspect) -> Result<bool> {
    let Suspect { input, output, .. } = *suspect;
    let mut dependents = HashSet::new();
    let mut is_before_suspect = false;
    for &node in nodes.iter().rev().skip_while(|node| node.id() != input.id()).skip(1) {
        let behind = &node.sorted_nodes()[1..];
        if behind.iter().any(|own| own.id() == input.id()) {
            let is_only_path = behind.iter().all(|own| !dependents.contains(&own.id()));
            if is_before_suspect && (is_only_path || joins(node, input, behind[0])?) {
                return Ok(true);
            }
            dependents.insert(node.id());
        }
        is_before_suspect |= node.id() == output.id();
    }
    Ok(false)
}

/// Whether `node` has the values of a skip connection from `input` to `other`. No order of nodes shows an
/// operand that is also behind another operand.
fn joins(node: &Tensor, input: &Tensor, other: &Tensor) -> Result<bool> {
    let (input, node, other) = (input.detach(), node.detach(), other.detach());
    if node.rank() != input.rank() || node.dtype() != input.dtype() {
        return Ok(false);
    }
    let is_copy = |a: &Tensor, b: &Tensor| -> Result<bool> {
        Ok(a.shape() == b.shape() && values_of(a)? == values_of(b)?)
    };
    if node.shape() == input.shape() {
        if other.shape() != input.shape() || other.dtype() != input.dtype() {
            return Ok(false);
        }
        let results = [&input + &other, &input - &other, &other - &input, &input * &other];
        for result in results {
            if is_copy(&node, &result?)? {
                return Ok(!is_copy(&node, &other)?);
            }
        }
        return Ok(false);
    }
    let mut longer = (0..node.rank()).filter(|&dim| node.dims()[dim] != input.dims()[dim]);
    let (Some(dim), None) = (longer.next(), longer.next()) else { return Ok(false) };
    let (len, whole) = (input.dims()[dim], node.dims()[dim]);
    // What is only copied or padded from one operand has no room for a second.
    if other.rank() != node.rank() || whole < len + other.dims()[dim] {
        return Ok(false);
    }
    for start in 0..=whole - len {
        if is_copy(&node.narrow(dim, start, len)?, &input)? {
            return Ok(!is_copy(&other, &input)?);
        }
    }
    Ok(false)
}
