//! `OrtApi`: each entry is either served, or fails with its name.

use std::ffi::{c_char, c_void};
use std::sync::LazyLock;
use std::{array, ptr};

use crate::status::{self, Status};
use crate::{attrs, context, inference, info, log, memory, registration, shape, value};

/// The names in their order, as of the version below. Later versions only add to the end.
const NAMES: &str = include_str!("entries.txt");
const VERSION: *const c_char = c"1.24.0".as_ptr();
/// Unlike the other entries with such names.
const RETURN_STATUS: [&str; 3] =
    ["GetExecutionProviderApi", "ReleaseAvailableProviders", "ReleaseSharedAllocator"];
/// With room for the entries of versions to come.
const ROWS: usize = 24;
const COLUMNS: usize = 32;

/// The name and the address of each entry that a module serves.
pub(crate) type Served = &'static [(&'static str, *const ())];

/// Defines entries that return a status, and after `plain` those that do not.
macro_rules! entries {
    (
        $(fn $name:ident($($argument:ident: $type:ty),* $(,)?) $body:block)*
        plain:
        $(fn $plain:ident($($given:ident: $kind:ty),* $(,)?) $(-> $result:ty)? $rest:block)*
    ) => {
        $(
            #[allow(non_snake_case)]
            unsafe extern "C" fn $name($($argument: $type),*) -> Option<Box<$crate::status::Status>> {
                $crate::status::serve(|| {
                    $body;
                    Ok(())
                })
            }
        )*
        $(
            #[allow(non_snake_case)]
            unsafe extern "C" fn $plain($($given: $kind),*) $(-> $result)? $rest
        )*

        pub(crate) const SERVED: $crate::table::Served = &[
            $((stringify!($name), $name as *const ()),)*
            $((stringify!($plain), $plain as *const ()),)*
        ];
    };
}

/// Where an entry stores a result.
pub(crate) type Out<'a, T> = &'a mut std::mem::MaybeUninit<T>;

type Table = [usize; ROWS * COLUMNS];

static API: LazyLock<Table> = LazyLock::new(|| {
    let served = [
        SERVED,
        attrs::SERVED,
        context::SERVED,
        inference::SERVED,
        info::SERVED,
        log::SERVED,
        memory::SERVED,
        registration::SERVED,
        shape::SERVED,
        status::SERVED,
        value::SERVED,
    ]
    .concat();
    let (mut names, unserved) = (NAMES.split_whitespace(), unserved_entries());
    array::from_fn(|slot| {
        let name = names.next().unwrap_or_default();
        let entry = match served.iter().find(|(known, _)| *known == name) {
            Some(&(_, entry)) => entry,
            None if RETURN_STATUS.contains(&name) => unserved[slot / COLUMNS][slot % COLUMNS],
            // Nothing of its kind has been handed out, so it is given null.
            None if name.starts_with("Release") => release_nothing as *const (),
            None if name.ends_with("Api") => further_table as *const (),
            None => unserved[slot / COLUMNS][slot % COLUMNS],
        };
        entry.expose_provenance()
    })
});

fn unserved_entries() -> [[*const (); COLUMNS]; ROWS] {
    macro_rules! instances {
        ($function:ident $call:tt $outer:tt $($index:literal)*) => {
            [$(instances!(@one $function $call $outer $index)),*]
        };
        (@one $function:ident [$($call:tt)*] [$($outer:tt)*] $index:literal) => {
            $function::<$($outer)* $index> $($call)*
        };
    }
    fn row<const ROW: usize>() -> [*const (); COLUMNS] {
        instances!(unserved [as *const ()] [ROW,] 0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15 16 17 18 19
            20 21 22 23 24 25 26 27 28 29 30 31)
    }
    instances!(row [()] [] 0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15 16 17 18 19 20 21 22 23)
}

extern "C" fn unserved<const ROW: usize, const COLUMN: usize>() -> Box<Status> {
    refuse(ROW * COLUMNS + COLUMN)
}

#[inline(never)]
extern "C" fn refuse(slot: usize) -> Box<Status> {
    match NAMES.split_whitespace().nth(slot) {
        Some(name) => status::unserved(format_args!("OrtApi::{name}")),
        None => status::unserved(format_args!("entry {slot} of OrtApi, from after version 1.24")),
    }
}

extern "C" fn release_nothing() {}

extern "C" fn further_table() -> &'static Table {
    extern "C" fn unserved() -> Box<Status> {
        status::unserved(format_args!("the API for training, editing, compiling or providers"))
    }
    static TABLE: LazyLock<Table> =
        LazyLock::new(|| [(unserved as *const ()).expose_provenance(); _]);
    &TABLE
}

entries! {
    plain:
    fn GetBuildInfoString() -> *const c_char {
        c"opweave".as_ptr()
    }
}

/// Libraries call entries that are newer than the version they ask for, so each gets them all.
pub(crate) extern "C" fn api(_version: u32) -> *const c_void {
    API.as_ptr().cast()
}

/// What `OrtGetApiBase` is, for a library that imports it.
pub extern "C" fn api_base() -> *const c_void {
    extern "C" fn version() -> *const c_char {
        VERSION
    }
    #[repr(C)]
    struct Base(extern "C" fn(u32) -> *const c_void, extern "C" fn() -> *const c_char);
    static BASE: Base = Base(api, version);
    ptr::from_ref(&BASE).cast()
}
