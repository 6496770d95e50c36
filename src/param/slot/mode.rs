//! How a converted layer multiplies.

use std::sync::Arc;

use candle_core::Tensor;

use super::{Role, Slot};
use crate::autograd::modes;
use crate::backend::{self, Arithmetic, Constant, Factor, Weight};
use crate::fp8::Recipe;
use crate::param::Origin;

#[derive(Clone, Copy)]
pub(crate) struct Fp8Mode {
    pub exact: bool,
    pub accumulates_fast: bool,
    pub recipe: Recipe,
    /// Whether the user named the recipe. If not, it may follow a checkpoint.
    pub is_chosen: bool,
    /// For a narrow layer beside wide ones: it is stored as they are, but rounds no operand.
    pub is_unrounded: bool,
    /// Whether its weight keeps the scale of its exact maximum, so that training can make up for the rounding.
    pub keeps_rounding: bool,
}

impl Fp8Mode {
    pub fn new(exact: bool, chosen: Option<Recipe>) -> Self {
        Self {
            exact,
            accumulates_fast: false,
            recipe: chosen.unwrap_or_default(),
            is_chosen: chosen.is_some(),
            is_unrounded: false,
            keeps_rounding: false,
        }
    }

    /// Whether a weight of `len` values is cast with [`Cast::shifts`](backend::Cast::shifts).
    pub fn shifts(self, len: usize) -> bool {
        !self.keeps_rounding && backend::can_shift(len)
    }

    /// Whether the user's choices leave room for `recipe`.
    pub fn accepts(self, recipe: Recipe) -> bool {
        !(self.is_chosen || self.exact && recipe == Recipe::Int8)
    }

    pub fn arithmetic(self) -> Arithmetic {
        match self.recipe {
            Recipe::Int8 => Arithmetic::Int8,
            _ if self.exact => Arithmetic::Exact,
            _ => Arithmetic::Fastest,
        }
    }

    /// That of a forward under [`precise_forward`](crate::nn::precise_forward).
    pub fn precise_arithmetic(self) -> Arithmetic {
        if self.exact { Arithmetic::Exact } else { Arithmetic::Precise }
    }

    /// That of a converted layer's output.
    pub fn forward_arithmetic(self) -> Arithmetic {
        match self.arithmetic() {
            Arithmetic::Fastest if self.accumulates_fast => Arithmetic::FastAccumulation,
            other => other,
        }
    }
}

impl Slot {
    /// A private slot that keeps only `codes` of `tensor`.
    pub fn in_fp8(tensor: &Tensor, codes: Factor, mode: Fp8Mode) -> Arc<Self> {
        let slot = Self::private(tensor);
        slot.start_with(Weight::Constant(Constant::Fp8(codes)));
        slot.state().roles[Role::Linear as usize] = true;
        slot.convert(mode);
        Origin::note_slot(tensor.id(), &slot);
        slot
    }

    pub fn convert(&self, mode: Fp8Mode) {
        self.state().fp8 = Some(mode);
    }

    /// Marks a constant that is held in a [format](crate::WeightFormat), and so suits any recipe.
    pub fn follow_initialize(&self) {
        self.state().follows_initialize = true;
    }

    pub fn follows_initialize(&self) -> bool {
        self.state().follows_initialize
    }

    /// Has such a constant multiply by `mode`, as a layer or as a tied head.
    pub fn convert_constant(&self, mode: Fp8Mode) {
        match (self.has(Role::Linear), self.has(Role::Table)) {
            (true, false) => self.convert(mode),
            (true, true) => self.speed_up_tied_head(mode),
            (false, _) => {}
        }
    }

    /// Gives the head that is tied to this table a mode, without converting its weight. It casts
    /// nothing to FP8, so the FP8 recipes are all one to it.
    pub fn speed_up_tied_head(&self, mode: Fp8Mode) {
        let recipe = if mode.recipe == Recipe::Int8 { mode.recipe } else { Recipe::default() };
        self.state().tied_head = Some(Fp8Mode { recipe, ..mode });
    }

    /// That of a converted layer, or of a tied head.
    pub fn mode(&self) -> Option<Fp8Mode> {
        let state = self.state();
        state.fp8.or(state.tied_head)
    }

    /// [`Self::mode`], if a use that starts now rounds any operand. Where a precise forward is left to candle, its
    /// backward is too.
    pub fn rounding(&self) -> Option<Fp8Mode> {
        let is_left_to_candle = modes::current().precise_forward
            && !backend::of(&self.device).is_ok_and(|backend| backend.multiplies_unrounded());
        self.mode()
            .filter(|mode| !mode.is_unrounded && modes::rounds_operands() && !is_left_to_candle)
    }

    /// Takes `recipe`, if the slot has a mode that accepts it.
    pub fn suggest_recipe(&self, recipe: Recipe) {
        let tied_head = self.state().tied_head;
        if let Some(mode) = tied_head.filter(|mode| mode.accepts(recipe)) {
            self.speed_up_tied_head(Fp8Mode { recipe, ..mode });
        }
        if let Some(mode) = self.fp8().filter(|mode| mode.accepts(recipe)) {
            self.state().fp8 = Some(Fp8Mode { recipe, ..mode });
        }
    }

    /// Whether it is a constant from `frozen_as_fp8` that has another recipe by default, and not by choice.
    pub fn is_constant_without(&self, recipe: Recipe) -> bool {
        let is_constant = matches!(self.weight(), Weight::Constant(Constant::Fp8(_)));
        is_constant && self.fp8().is_some_and(|mode| !mode.is_chosen && mode.recipe != recipe)
    }
}
