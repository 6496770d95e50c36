use crate::fp8::OptLevel;
use crate::fp8::Recipe;
use crate::optim::Options;
use crate::param::Fp8Mode;

pub(super) type Filter<'a> = Box<dyn Fn(&str) -> bool + 'a>;

type OptionChange = Box<dyn Fn(&mut Options)>;

/// The options of [`initialize_with`](crate::initialize_with).
///
/// A filter is given each variable's full name, such as `layers.0.mlp.up_proj.weight`. One that
/// matches nothing is an error.
///
/// ```
/// use msamp::{Config, OptLevel};
/// let config = Config::new(OptLevel::O2)
///     .exclude(|name| name.starts_with("classifier."))
///     .freeze(|name| name.starts_with("layers.0."))
///     .seed(7);
/// ```
#[derive(Default)]
pub struct Config<'a> {
    pub(super) level: OptLevel,
    pub(super) excluded: Vec<Filter<'a>>,
    pub(super) frozen: Vec<Filter<'a>>,
    pub(super) recipe: Option<Recipe>,
    pub(super) exact_gemm: bool,
    pub(super) fast_accumulation: bool,
    /// Changes to the optimizer's options, in the order that they were asked for.
    pub(super) option_changes: Vec<OptionChange>,
    pub(super) allow_no_layers: bool,
    pub(super) f32_baseline: bool,
    /// Not an option: the caller of a single layer made its variable, and may read it until the first step.
    pub(super) is_one_layer: bool,
}

impl<'a> Config<'a> {
    /// What [`initialize`](crate::initialize) uses.
    pub fn new(level: OptLevel) -> Self {
        Self { level, ..Self::default() }
    }

    /// Trains the matching variables as before: no FP8 GEMM, gradient or moment.
    pub fn exclude(mut self, filter: impl Fn(&str) -> bool + 'a) -> Self {
        self.excluded.push(Box::new(filter));
        self
    }

    /// Stops training the matching variables, which keep their values and dtype. A frozen Linear
    /// multiplies in FP8 unless it is also excluded, and computes no weight gradient, under any later
    /// optimizer too. Backward stops where nothing before it trains.
    ///
    /// For variables that are to train later, prefer the optimizer's [`freeze`](crate::optim::AnyAdam::freeze).
    pub fn freeze(mut self, filter: impl Fn(&str) -> bool + 'a) -> Self {
        self.frozen.push(Box::new(filter));
        self
    }

    /// Sets how the layers that this call converts round their operands. Without it they scale
    /// [per tensor](Recipe::PerTensor), until a checkpoint that is loaded names another recipe.
    pub fn recipe(self, recipe: Recipe) -> Self {
        Self { recipe: Some(recipe), ..self }
    }

    /// Sets [`Options::seed`], the seed of stochastic rounding.
    pub fn seed(self, seed: u64) -> Self {
        self.change_options(move |options| options.seed = seed)
    }

    /// Sets [`Options::f32_master`], which leaves the VarMap's entries in F32 for code that needs them so.
    pub fn f32_master(self, f32_master: bool) -> Self {
        self.change_options(move |options| options.f32_master = f32_master)
    }

    /// Has the layers that this call converts sum their FP8 products in true f32, instead of on the
    /// faster path: 16-bit integers on a CPU, and FP8 tensor cores on a GPU. A head then
    /// multiplies its operands unrounded. With [`Recipe::Int8`] it is an error.
    pub fn exact_gemm(self, exact_gemm: bool) -> Self {
        Self { exact_gemm, ..self }
    }

    /// Has the forward of the layers that this call converts leave each whole sum in the FP8 tensor
    /// cores, which keep about 14 bits of it, instead of adding its parts in f32. That is faster, and its
    /// error grows with a layer's inputs. It is an error without such a GPU, and with `exact_gemm`.
    pub fn fast_accumulation(self, fast_accumulation: bool) -> Self {
        Self { fast_accumulation, ..self }
    }

    /// Sets [`Options::second_moment_8bit`], for 5 bytes a weight.
    pub fn second_moment_8bit(self, second_moment_8bit: bool) -> Self {
        self.change_options(move |options| options.second_moment_8bit = second_moment_8bit)
    }

    /// Sets [`Options::factored`], for 4 bytes a weight.
    pub fn factored(self, factored: bool) -> Self {
        self.change_options(move |options| options.factored = factored)
    }

    /// Sets [`Options::step_in_backward`], which saves the
    /// gradient's byte.
    pub fn step_in_backward(self, step_in_backward: bool) -> Self {
        self.change_options(move |options| options.step_in_backward = step_in_backward)
    }

    /// Accepts a model with no layer to convert, which then gains only the low-bit optimizer state.
    pub fn allow_no_layers(self, allow_no_layers: bool) -> Self {
        Self { allow_no_layers, ..self }
    }

    /// Runs the same program in full precision, to compare with: no layer is converted, and the optimizer
    /// keeps F32 moments. It overrides the level and every setting that rounds or saves memory. What is
    /// frozen stays frozen, and the returned types stay the same.
    ///
    /// A model that was built with 16-bit weights is an error.
    pub fn f32_baseline(self, f32_baseline: bool) -> Self {
        Self { f32_baseline, ..self }
    }

    /// What is left under [`Self::f32_baseline`].
    pub(super) fn into_baseline(self) -> Self {
        let Self { excluded, frozen, option_changes, f32_baseline, .. } = self;
        let plain = Self::new(OptLevel::O0).allow_no_layers(true);
        Self { excluded, frozen, option_changes, f32_baseline, ..plain }
            .second_moment_8bit(false)
            .factored(false)
            .step_in_backward(false)
    }

    fn change_options(mut self, change: impl Fn(&mut Options) + 'static) -> Self {
        self.option_changes.push(Box::new(change));
        self
    }

    pub(super) fn mode(&self) -> Fp8Mode {
        Fp8Mode {
            accumulates_fast: self.fast_accumulation,
            ..Fp8Mode::new(self.exact_gemm, self.recipe)
        }
    }
}

impl std::fmt::Debug for Config<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Config")
            .field("level", &self.level)
            .field("recipe", &self.recipe)
            .field("exact_gemm", &self.exact_gemm)
            .field("fast_accumulation", &self.fast_accumulation)
            .field("allow_no_layers", &self.allow_no_layers)
            .field("f32_baseline", &self.f32_baseline)
            .finish_non_exhaustive()
    }
}
