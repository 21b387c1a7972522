//! Max pooling of images, where the windows tile them.

use super::{Rule, Signature};
use crate::fusion::loops::{Builder, Loop};
use crate::fusion::program::Program;

/// Each element of a window is a load of its own.
const LARGEST_WINDOW: usize = 9;

pub(super) fn rule(name: &str) -> Option<Rule> {
    Some(match name {
        "max_pool2d_with_indices" => forward,
        "max_pool2d_with_indices_backward" => backward,
        _ => return None,
    })
}

/// The height and width of the windows. The images are the argument `at`, and the settings follow.
fn window(call: &Signature<'_>, at: usize) -> Option<[usize; 2]> {
    let pair = |at| call.integers(at).and_then(|list| Some([*list.first()?, *list.last()?]));
    let (window, &[_, _, height, width]) = (pair(at + 1)?, call.tensor(at)?.sizes()) else {
        return None;
    };
    let is_plain = pair(at + 2).unwrap_or(window) == window
        && (pair(at + 3)?, pair(at + 4)?) == ([0, 0], [1, 1]);
    let [high, wide] = window.map(|size| size as usize);
    let tiles = height.is_multiple_of(high) && width.is_multiple_of(wide);
    (is_plain && tiles && high * wide <= LARGEST_WINDOW).then_some([high, wide])
}

fn forward(call: &Signature<'_>, _: &mut Program) -> Option<Vec<Loop>> {
    let (images, [high, wide], result) = (call.tensor(0)?, window(call, 0)?, call.result(0)?);
    let (builder, width) = (Builder::new(result.sizes()), images.sizes()[3]);
    let mut best = None;
    for (y, x) in (0..high).flat_map(|y| (0..wide).map(move |x| (y, x))) {
        let corners =
            images.sliced(2, y, result.sizes()[2], high).sliced(3, x, result.sizes()[3], wide);
        let (value, place) =
            (builder.load(&corners)?, builder.index(y * width + x, &[0, 0, high * width, wide]));
        let (most, at) = *best.get_or_insert((value, place));
        let wins = value.gt(most) | !value.eq(value);
        best = Some((value.if_else(wins, most), place.if_else(wins, at)));
    }
    builder.store(result, best?.0)?;
    builder.store(call.result(1)?, best?.1)?;
    Some(vec![builder.finish()])
}

fn backward(call: &Signature<'_>, _: &mut Program) -> Option<Vec<Loop>> {
    let ([high, wide], mut result) = (window(call, 1)?, call.result(0)?.clone());
    let layout = &mut result.form.layout;
    let (&[batch, channels, height, width], &[n, c, y, x]) =
        (&layout.sizes[..], &layout.strides[..])
    else {
        return None;
    };
    layout.sizes = vec![batch, channels, height / high, high, width / wide, wide];
    layout.strides = vec![n, c, y * high, y, x * wide, x];
    let builder = Builder::new(result.sizes());
    let of_window = |at| Some(builder.read(builder.access(call.tensor(at)?, [0, 1, 2, 4])?));
    let place = builder.index(0, &[0, 0, high * width, width, wide, 1]);
    builder.store(&result, of_window(0)?.if_else(of_window(7)?.eq(place), 0.0))?;
    Some(vec![builder.finish()])
}
