//! Pooling as layers.

use super::layer::stateless;
use crate::{Extent, PoolOptions, Result, Tensor};

macro_rules! pools {
    ($($axes:literal: $($layer:ident = $method:ident),*; $($adaptive:ident = $adaptive_method:ident),*;)*) => {$(
        stateless! {
            $($layer(window: impl Into<PoolOptions<$axes>> => PoolOptions<$axes> = window.into()) = $method;)*
            $($adaptive(size: impl Extent<$axes> => [usize; $axes] = size.into_sizes()) = $adaptive_method;)*
        }
    )*};
}

pools! {
    1: MaxPool1d = max_pool1d, AvgPool1d = avg_pool1d;
       AdaptiveMaxPool1d = adaptive_max_pool1d, AdaptiveAvgPool1d = adaptive_avg_pool1d;
    2: MaxPool2d = max_pool2d, AvgPool2d = avg_pool2d;
       AdaptiveMaxPool2d = adaptive_max_pool2d, AdaptiveAvgPool2d = adaptive_avg_pool2d;
    3: MaxPool3d = max_pool3d, AvgPool3d = avg_pool3d;
       AdaptiveMaxPool3d = adaptive_max_pool3d, AdaptiveAvgPool3d = adaptive_avg_pool3d;
}
