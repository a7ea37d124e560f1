//! C's structs and constants, written by hand so that building needs no header, and tested against
//! the system's.

/// Declares a module's C types and constants, and a test that the `headers` agree with each.
///
/// ```text
/// c_abi! {
///     headers ["sys/socket.h"];
///     const AF_INET: c_int = 2;
///     struct linger { l_onoff: c_int, seconds as "l_linger": c_int }
///     struct head as "struct msghdr" prefix { msg_name: *mut c_void }
/// }
/// ```
///
/// `as` gives a name in C, which is empty for an anonymous type. A `prefix` may be shorter than C's
/// struct. A field that starts with `_` is only padding. Zeros must be a value of every field.
macro_rules! c_abi {
    (headers $headers:tt; $($items:tt)*) => {
        c_abi!(@next $headers [] $($items)*);
    };
    (@next $headers:tt [$($claims:expr,)*]) => {
        #[test]
        fn the_headers_agree() {
            $crate::c_abi::check(&$headers, &[$($claims),*]);
        }
    };
    (@next $headers:tt [$($claims:tt)*]
        $(#[$doc:meta])* const $name:ident: $ty:ty = $value:expr; $($rest:tt)*
    ) => {
        $(#[$doc])*
        pub const $name: $ty = $value;
        c_abi!(@next $headers [
            $($claims)*
            $crate::c_abi::constant(stringify!($name), $name as u64, size_of::<$ty>()),
        ] $($rest)*);
    };
    (@next $headers:tt $claims:tt
        $(#[$doc:meta])* $kind:ident $name:ident $(as $c:literal)? prefix $fields:tt $($rest:tt)*
    ) => {
        c_abi!(@type $headers $claims [$(#[$doc])*] $kind $name [$($c)?] ">=" $fields $($rest)*);
    };
    (@next $headers:tt $claims:tt
        $(#[$doc:meta])* $kind:ident $name:ident $(as $c:literal)? {$($fields:tt)*} $($rest:tt)*
    ) => {
        c_abi!(@type $headers $claims [$(#[$doc])*] $kind $name [$($c)?] "==" {$($fields)*} $($rest)*);
    };
    (@type $headers:tt [$($claims:tt)*] [$($doc:tt)*] $kind:ident $name:ident [$($c:literal)?]
        $relation:literal
        {$($(#[$field_doc:meta])* $field:ident $(as $c_field:literal)?: $ty:ty),* $(,)?}
        $($rest:tt)*
    ) => {
        $($doc)*
        #[repr(C)]
        #[derive(Clone, Copy)]
        #[allow(non_camel_case_types, reason = "the names are C's")]
        pub $kind $name {
            $($(#[$field_doc])* pub $field: $ty,)*
        }

        impl Default for $name {
            #[allow(unsafe_code)]
            #[inline]
            fn default() -> Self {
                // SAFETY: zeros are a value of each of C's types.
                unsafe { std::mem::zeroed() }
            }
        }

        c_abi!(@next $headers [
            $($claims)*
            $crate::c_abi::layout(
                [$($c,)? concat!(stringify!($kind), " ", stringify!($name))][0],
                ($relation, size_of::<$name>()),
                &[$((
                    [$($c_field,)? stringify!($field)][0],
                    std::mem::offset_of!($name, $field),
                    size_of::<$ty>(),
                )),*],
            ),
        ] $($rest)*);
    };
}

/// A C assertion that a constant of `bytes` has `value`.
#[cfg(test)]
pub fn constant(name: &str, value: u64, bytes: usize) -> Vec<String> {
    let bits = 8 * bytes;
    vec![format!(
        "(uint{bits}_t)({name}) == (uint{bits}_t){value}ULL"
    )]
}

/// C assertions that a type has a size, and fields with these offsets and sizes.
#[cfg(test)]
pub fn layout(name: &str, size: (&str, usize), fields: &[(&str, usize, usize)]) -> Vec<String> {
    if name.is_empty() {
        return Vec::new();
    }
    let mut claims = vec![format!("sizeof({name}) {} {}", size.0, size.1)];
    for (field, offset, bytes) in fields.iter().filter(|field| !field.0.starts_with('_')) {
        let field = field.trim_start_matches("r#");
        claims.push(format!("offsetof({name}, {field}) == {offset}"));
        claims.push(format!("sizeof((({name} *)0)->{field}) == {bytes}"));
    }
    claims
}

/// Has the C compiler check each assertion.
#[cfg(test)]
pub fn check(headers: &[&str], claims: &[Vec<String>]) {
    use std::io::Write;
    use std::process::{Command, Stdio};

    let includes = ["stddef.h", "stdint.h"].iter().chain(headers);
    let includes = includes.map(|header| format!("#include <{header}>\n"));
    let claims = claims.iter().flatten();
    let claims = claims.map(|claim| format!("_Static_assert({claim}, \"{claim}\");\n"));
    let source: String = includes.chain(claims).collect();

    let mut compiler = Command::new("cc")
        .args(["-D_GNU_SOURCE", "-fsyntax-only", "-x", "c", "-"])
        .stdin(Stdio::piped())
        .spawn()
        .expect("this test needs a C compiler");
    let input = compiler.stdin.take();
    input.unwrap().write_all(source.as_bytes()).unwrap();
    assert!(
        compiler.wait().unwrap().success(),
        "{headers:?} are missing, or differ as the compiler has said"
    );
}

#[cfg(test)]
mod tests {
    #[test]
    #[should_panic = "differ"]
    fn a_wrong_offset_is_caught() {
        let claims = super::layout("struct linger", ("==", 8), &[("l_linger", 0, 4)]);
        super::check(&["sys/socket.h"], &[claims]);
    }
}
