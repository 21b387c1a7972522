//! Finding a model's linear layers by path, and changing them from outside.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::panic::AssertUnwindSafe;
use std::rc::Rc;

use super::{FourBits, Linear};
use crate::error::{ErrorKind, Site, ensure};
use crate::raw::observe::{self, Event};
use crate::{Module, Result, Tensor, TensorOptions, Visitor, module};

/// What runs in the place of a [`Linear`], such as a low-rank adapter around it. Its fields become the layer's,
/// so the model trains, moves and saves them.
///
/// ```
/// use flodl::nn::{Linear, Replacement, Sequential, linear_layers};
/// use flodl::{Module, Parameter, Result, Tensor};
///
/// #[derive(Module)]
/// struct Scaled {
///     gain: Parameter,
/// }
///
/// impl Replacement for Scaled {
///     fn forward(&self, x: &Tensor, original: &dyn Fn(&Tensor) -> Result<Tensor>) -> Result<Tensor> {
///         original(x)? * &self.gain
///     }
/// }
///
/// let net = Sequential::new().with(Linear::new(4, 8)?).with(Linear::new(8, 2)?);
/// for layer in linear_layers(&net, &["0"])? {
///     let gain = Parameter::new(Tensor::ones(&[layer.out_features()], layer.options())?)?;
///     layer.replace(Scaled { gain })?;
/// }
/// assert_eq!(net.named_parameters()[2].0, "0.gain");
/// # Ok::<(), flodl::Error>(())
/// ```
pub trait Replacement: Module {
    /// The layer's result. `original` applies the layer as it was.
    fn forward(
        &self,
        input: &Tensor,
        original: &dyn Fn(&Tensor) -> Result<Tensor>,
    ) -> Result<Tensor>;
}

/// The [`Linear`] layers of a model, exported ones too, whose paths end with one of the patterns.
///
/// A pattern is whole names with dots between them, as `q_proj` and `layers.3.mlp.up_proj` are. In it, `*`
/// stands for anything. It is an error if a pattern other than `*` finds nothing. Layers within a
/// [`Replacement`] are passed over, and one that is shared comes once.
#[track_caller]
pub fn linear_layers<M: Module + ?Sized>(
    model: &M,
    patterns: &[impl AsRef<str>],
) -> Result<Vec<LinearRef>> {
    let (all, mut chosen) = (every_layer(model), HashSet::new());
    for pattern in patterns.iter().map(AsRef::as_ref) {
        let found = Vec::from_iter(all.iter().filter(|own| ends_with(&own.path, pattern)));
        if found.is_empty() && pattern != "*" {
            let names =
                BTreeSet::from_iter(all.iter().filter_map(|own| own.path.rsplit('.').next()));
            let names = Vec::from_iter(names.into_iter().take(20));
            let message =
                format!("no linear layer's path ends with {pattern:?}; they end with {names:?}");
            return Err(Site::here("linear_layers").error(ErrorKind::InvalidArgument, message));
        }
        chosen.extend(found.into_iter().map(LinearRef::id));
    }
    Ok(all.into_iter().filter(|own| chosen.remove(&own.id())).collect())
}

/// A shared layer comes once for each of its paths.
fn every_layer<M: Module + ?Sized>(model: &M) -> Vec<LinearRef> {
    let mut all = module::layers(model, |path, layer: &Linear| {
        let (weight, bias) = (layer.weight.clone(), layer.bias.clone());
        let changes = AssertUnwindSafe(layer.changes.clone());
        let layer = Linear { weight, bias, changes, ..*layer };
        LinearRef { path: path.to_owned(), layer, tied_to: None }
    });
    all.dedup_by(|inner, outer| outer.is_replaced() && inner.path.starts_with(&outer.key("")));
    let owners = HashMap::<_, _>::from_iter(all.iter().map(|own| (own.key("weight"), own.id())));
    let tied = model.tied_keys();
    let groups = HashMap::<_, _>::from_iter(
        tied.iter().flat_map(|keys| keys.iter().map(move |key| (key, keys))),
    );
    for layer in &mut all {
        let mut keys = groups.get(&layer.key("weight")).into_iter().copied().flatten();
        layer.tied_to = keys.find(|key| owners.get(*key) != Some(&layer.id())).cloned();
    }
    all
}

fn ends_with(path: &str, pattern: &str) -> bool {
    let (path, pattern) = (format!(".{path}"), format!(".{pattern}"));
    let mut pieces = pattern.rsplit('*');
    let before = pieces.next().and_then(|last| path.strip_suffix(last));
    before
        .and_then(|before| pieces.try_fold(before, |rest, piece| Some(&rest[..rest.rfind(piece)?])))
        .is_some()
}

/// A [`Linear`] within a model, from [`linear_layers`]. As a module it is that layer.
///
/// A change holds wherever the model calls the layer, and a compiled step follows it. Code that uses the
/// layer's `weight` itself does not see a replacement.
#[derive(Debug)]
pub struct LinearRef {
    path: String,
    layer: Linear,
    tied_to: Option<String>,
}

impl LinearRef {
    /// Its path in the model.
    pub fn path(&self) -> &str {
        &self.path
    }

    /// The width of its input.
    pub fn in_features(&self) -> usize {
        self.features(1)
    }

    /// The width of its result.
    pub fn out_features(&self) -> usize {
        self.features(0)
    }

    /// Its device and dtype, which for 4 bits is the dtype that it had.
    pub fn options(&self) -> TensorOptions {
        self.layer.four_bits().map_or(self.layer.weight.options(), |weight| weight.scales.options())
    }

    /// Whether it stores its weight as `[in, out]`.
    pub fn is_transposed(&self) -> bool {
        self.layer.is_transposed
    }

    /// Whether something else in the model has the same weight.
    pub fn is_tied(&self) -> bool {
        self.tied_to.is_some()
    }

    /// Whether it has a [`Replacement`].
    pub fn is_replaced(&self) -> bool {
        self.layer.replacement().is_some()
    }

    /// Whether its weight is in 4 bits.
    pub fn is_quantized(&self) -> bool {
        self.layer.four_bits().is_some()
    }

    /// The weight that it applies, detached, and `[out, in]` however it is stored.
    #[track_caller]
    pub fn weight(&self) -> Result<Tensor> {
        match self.layer.four_bits() {
            Some(weight) => weight.weight(),
            None => self.layer.turned(&self.layer.weight.detach()?),
        }
    }

    /// Has the layer run `replacement`, which takes on its `train` or `eval` mode. It is an error if it has one.
    #[track_caller]
    pub fn replace(&self, replacement: impl Replacement + 'static) -> Result<()> {
        let (site, path) = (Site::here("LinearRef::replace"), &self.path);
        ensure!(!self.is_replaced(), site, InvalidArgument, "`{path}` has been replaced already");
        ensure!(
            !module::layers(&replacement, |_, inner: &Linear| id_of(inner)).contains(&self.id()),
            site,
            InvalidArgument,
            "the replacement of `{path}` holds that layer itself; mark that field `#[module(skip)]`"
        );
        note_change(site)?;
        if self.layer.changes.mode.is_training() {
            replacement.train()
        } else {
            replacement.eval()
        }
        self.layer.changes.replacement.replace(Some(Rc::new(replacement)));
        Ok(())
    }

    /// Takes its replacement away, if it has one.
    #[track_caller]
    pub fn remove_replacement(&self) -> Result<()> {
        note_change(Site::here("LinearRef::remove_replacement"))?;
        self.layer.changes.replacement.take();
        Ok(())
    }

    /// Freezes the weight for good in 4 bits, as QLoRA does: NormalFloat, with a scale for each 64 values. Each
    /// pass expands it for its own product only. It is an error if the weight is tied.
    ///
    /// The layer's `weight` is then empty, and its keys are `weight_codes` and `weight_scales`.
    #[track_caller]
    pub fn quantize(&self) -> Result<()> {
        let (site, weight) = (Site::here("LinearRef::quantize"), &self.layer.weight);
        if let Some(other) = &self.tied_to {
            let message = format!("the weight of `{}` is tied to `{other}`", self.path);
            return Err(site.error(ErrorKind::InvalidArgument, message));
        }
        if self.is_quantized() {
            return Ok(());
        }
        note_change(site)?;
        let (four_bits, empty) =
            (FourBits::new(&self.weight()?)?, Tensor::zeros(&[0, 0], weight.options())?);
        weight.freeze()?;
        weight.0.set_data(&empty.0, site)?;
        self.layer.changes.four_bits.replace(Some(four_bits));
        Ok(())
    }

    fn features(&self, axis: usize) -> usize {
        let stored = || self.layer.weight.size((axis ^ usize::from(self.is_transposed())) as isize);
        self.layer.four_bits().map_or_else(|| stored().unwrap_or(0), |weight| weight.shape[axis])
    }

    fn key(&self, name: &str) -> String {
        if self.path.is_empty() { name.to_owned() } else { format!("{}.{name}", self.path) }
    }

    fn id(&self) -> usize {
        id_of(&self.layer)
    }
}

fn id_of(layer: &Linear) -> usize {
    Rc::as_ptr(&layer.changes).addr()
}

impl Module for LinearRef {
    fn visit(&self, visitor: &mut Visitor<'_>) {
        self.layer.visit(visitor);
    }
}

fn note_change(site: Site) -> Result<()> {
    observe::note_new_state();
    observe::report(site, Event::HostWork("changes a layer"))
}
