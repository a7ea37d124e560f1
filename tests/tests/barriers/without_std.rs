//! The barriers with as much of `std` as they name, so that no target's library need be installed.

#![feature(no_core, lang_items, rustc_attrs, decl_macro)]
#![no_core]
#![crate_type = "lib"]

extern crate self as std;

#[lang = "pointee_sized"]
trait PointeeSized {}
#[lang = "meta_sized"]
trait MetaSized: PointeeSized {}
#[lang = "sized"]
trait Sized: MetaSized {}
#[lang = "copy"]
trait Copy {}

#[rustc_builtin_macro]
macro_rules! cfg {
    () => {};
}
#[rustc_builtin_macro]
macro_rules! cfg_select {
    () => {};
}

mod arch {
    #[rustc_builtin_macro]
    pub macro asm() {}
}

mod sync {
    pub mod atomic {
        pub enum Ordering {
            Acquire,
            SeqCst,
        }

        unsafe extern "Rust" {
            pub safe fn compiler_fence(order: Ordering);
            pub safe fn fence(order: Ordering);
        }
    }
}

#[path = "../../../driver/src/pci/barrier.rs"]
mod barrier;

#[unsafe(no_mangle)]
fn both() {
    barrier::to_device();
    barrier::from_device();
}
