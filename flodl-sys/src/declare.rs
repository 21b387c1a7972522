//! Macros that declare the C header's items, and let a test compare them with it.

/// A table of functions. Each field is the C name without the prefix.
macro_rules! function_table {
    ($(#[$doc:meta])* $table:ident, $prefix:literal {
        $(fn $name:ident($($argument:ident: $type:ty),*) $(-> $result:ty)?;)*
    }) => {
        $(#[$doc])*
        #[derive(Debug)]
        pub struct $table {
            $(
                #[doc = concat!("`", $prefix, stringify!($name), "`")]
                pub $name: unsafe extern "C" fn($($argument: $type),*) $(-> $result)?,
            )*
        }

        impl $table {
            /// # Safety
            ///
            /// `shim` must have been built from this crate's header.
            pub(crate) unsafe fn bind(shim: &$crate::platform::SharedObject) -> Result<Self, String> {
                Ok(Self {
                    // SAFETY: a test holds each of these types to the header's.
                    $($name: unsafe { shim.function(concat!($prefix, stringify!($name)))? },)*
                })
            }

            #[cfg(test)]
            pub(crate) fn claims() -> Vec<String> {
                use $crate::declare::header::CType;
                vec![$(format!(
                    "std::is_same_v<decltype(&{}{}), {}>",
                    $prefix,
                    stringify!($name),
                    <unsafe extern "C" fn($($type),*) $(-> $result)?>::c_name(),
                )),*]
            }
        }
    };
}

/// The header's constants, opaque types and structs.
macro_rules! header_types {
    (
        constants { $($constant:ident = $value:expr,)* }
        opaque { $($opaque:ident,)* }
        $(struct $record:ident { $($field:ident: $type:ty,)* })*
    ) => {
        $(#[doc = "See `flodl.h`."] pub const $constant: i32 = $value;)*
        $(
            #[doc = "See `flodl.h`."]
            #[repr(C)]
            #[derive(Debug)]
            pub struct $opaque([u8; 0]);
        )*
        $(
            #[doc = "See `flodl.h`."]
            #[repr(C)]
            #[derive(Clone, Copy, Debug)]
            pub struct $record { $(#[doc = "See `flodl.h`."] pub $field: $type,)* }
        )*

        #[cfg(test)]
        pub(crate) fn claims() -> Vec<String> {
            use $crate::declare::header::CType;
            let mut claims = vec![$(format!("{} == {}", stringify!($constant), $constant)),*];
            $(
                let record = stringify!($record);
                claims.push(format!("sizeof({record}) == {}", size_of::<$record>()));
                $(claims.push(format!(
                    "offsetof({record}, {0}) == {1} && std::is_same_v<decltype({record}::{0}), {2}>",
                    stringify!($field),
                    std::mem::offset_of!($record, $field),
                    <$type>::c_name(),
                ));)*
            )*
            claims
        }

        #[cfg(test)]
        c_names! { $($opaque => stringify!($opaque),)* $($record => stringify!($record),)* }
    };
}

#[cfg(test)]
macro_rules! c_names {
    ($($type:ty => $name:expr,)*) => {$(
        impl $crate::declare::header::CType for $type {
            fn c_name() -> String {
                $name.to_owned()
            }
        }
    )*};
}

#[cfg(test)]
pub(crate) mod header {
    use std::ffi::{c_char, c_void};
    use std::io::Write;
    use std::process::{Command, Stdio};

    const HEADER: &str = include_str!("../csrc/flodl.h");

    /// How C++ spells a type.
    pub(crate) trait CType {
        fn c_name() -> String;
    }

    c_names! {
        () => "void", c_void => "void", c_char => "char", bool => "bool", usize => "size_t",
        i32 => "int32_t", i64 => "int64_t", u32 => "uint32_t", u64 => "uint64_t",
        f32 => "float", f64 => "double",
    }

    impl<T: CType> CType for *const T {
        fn c_name() -> String {
            format!("{} const*", T::c_name())
        }
    }

    impl<T: CType> CType for *mut T {
        fn c_name() -> String {
            format!("{}*", T::c_name())
        }
    }

    /// A function pointer that may be null.
    impl<T: CType> CType for Option<T> {
        fn c_name() -> String {
            T::c_name()
        }
    }

    macro_rules! c_functions {
        ($(($($argument:ident)*))*) => {$(
            impl<R: CType, $($argument: CType),*> CType
                for unsafe extern "C" fn($($argument),*) -> R
            {
                fn c_name() -> String {
                    let arguments: &[String] = &[$($argument::c_name()),*];
                    format!("std::add_pointer_t<{}({})>", R::c_name(), arguments.join(", "))
                }
            }
        )*};
    }
    c_functions!(() (A) (A B) (A B C) (A B C D) (A B C D E) (A B C D E F) (A B C D E F G) (A B C D E F G H));

    /// Has the C++ compiler judge each claim about the header.
    fn verify(claims: &[String]) -> Result<(), String> {
        let mut source = format!("#include <type_traits>\n{HEADER}");
        source.extend(claims.iter().map(|claim| format!("static_assert({claim});\n")));
        let mut compiler = Command::new(std::env::var_os("CXX").unwrap_or("c++".into()))
            .args(["-std=c++20", "-fsyntax-only", "-xc++", "-"])
            .stdin(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()
            .unwrap();
        compiler.stdin.take().unwrap().write_all(source.as_bytes()).unwrap();
        let output = compiler.wait_with_output().unwrap();
        let complaints = String::from_utf8_lossy(&output.stderr).into_owned();
        if output.status.success() { Ok(()) } else { Err(complaints) }
    }

    #[test]
    fn the_declarations_match_the_header() {
        let claims = [crate::types::claims(), crate::Core::claims(), crate::Cuda::claims()];
        if let Err(complaints) = verify(&claims.concat()) {
            panic!("{complaints}");
        }
    }

    #[test]
    fn a_wrong_declaration_is_noticed() {
        let wrong = <unsafe extern "C" fn(u32) -> *mut crate::flodl_error>::c_name();
        let claim = format!("std::is_same_v<decltype(&flodl_manual_seed), {wrong}>");
        assert!(verify(&[claim]).unwrap_err().contains("static"));
    }

    #[test]
    fn every_function_of_the_header_is_declared() {
        let declared = [crate::Core::claims(), crate::Cuda::claims()].concat().join("\n");
        let functions = HEADER
            .lines()
            .filter_map(|line| line.split_once('(')?.0.rsplit(' ').next())
            .filter(|name| name.starts_with("flodl_"));
        let missing: Vec<_> =
            functions.filter(|name| !declared.contains(&format!("&{name})"))).collect();
        assert_eq!(missing, [""; 0]);
    }
}
