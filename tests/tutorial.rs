//! The programs of the tutorial and of the page on fusion, as doc tests.

#[cfg(doctest)]
#[doc = include_str!("../docs/tutorial/README.md")]
#[doc = include_str!("../docs/tutorial/table.md")]
#[doc = include_str!("../docs/tutorial/images.md")]
#[doc = include_str!("../docs/tutorial/language-model.md")]
#[doc = include_str!("../docs/tutorial/speed.md")]
#[doc = include_str!("../docs/tutorial/testing.md")]
#[doc = include_str!("../docs/fusion.md")]
struct Tutorial;
