//! One or more files as one sequence of records.

use std::path::{self, Path, PathBuf};
use std::sync::Arc;

use super::field::Field;
use super::folder::Folder;
use super::stream::Stream;
use super::{Extras, Request, Source, format};
use crate::api::reader::{Feed, Stage};
use crate::base::{Error, ErrorKind, Result, ensure};
use crate::graph::Input;
use crate::io::DataOptions;
use crate::io::kept::Column;
use crate::io::location::Location;
use crate::tensor::memory::Pool;
use crate::tensor::{DType, Span, Tensor, Tensors};

pub(in crate::io) fn open(
    paths: &[PathBuf],
    inputs: &[Input],
    options: &DataOptions,
) -> Result<Box<dyn Stage>> {
    Ok(Box::new(DataSet::open(paths, inputs, options, Extras::default())?))
}

/// A file's number, and how many of its records have been read.
pub(in crate::io) type Position = (usize, u64);

/// Of a larger bad record, only the place is told.
pub(in crate::io) const LARGEST_COPY: usize = 64 << 10;

pub(in crate::io) struct Record {
    pub(in crate::io) span: Span,
    /// Where the next one is.
    pub(in crate::io) next: Position,
    /// The error of a bad record names its line, but not its file.
    pub(in crate::io) inputs: Result<Tensors>,
    /// Of a bad record, as many as could be read.
    pub(in crate::io) kept: Vec<Tensor>,
    /// For a bad record of a text file.
    pub(in crate::io) text: Option<String>,
}

struct File {
    request: Request,
    /// `None` for standard input.
    path: Option<PathBuf>,
    /// Whether it can be opened again, unlike a pipe.
    is_lasting: bool,
    extension: String,
}

impl File {
    fn find(path: &Path, like: &Request) -> Result<Self> {
        let location = (path.as_os_str() != "-").then(|| Location::parse(path)).transpose()?;
        let name = location.as_ref().map_or("standard input".into(), |at| at.to_string().into());
        let request = Request { name, warned: Arc::default(), ..like.clone() };
        let extension = location.as_ref().map(Location::extension).unwrap_or_default();
        let fetch = |at: Location| path::absolute(at.fetch()?).map_err(Error::invalid);
        let path = request.check().and_then(|()| location.map(fetch).transpose());
        let path = path.map_err(|error| error.context(&request.name))?;
        let is_lasting = path.as_ref().is_some_and(|path| path.is_file() || path.is_dir());
        Ok(Self { request, path, is_lasting, extension })
    }

    fn open(&self) -> Result<Box<dyn Source>> {
        let Self { request, extension, .. } = self;
        let source = match self.path.as_deref() {
            Some(path) if path.is_dir() => Folder::open(path, request).map(|it| Box::new(it) as _),
            path => Stream::open(path).and_then(|it| format::open(it, extension, request)),
        };
        source.map_err(|error| error.context(&request.name))
    }
}

pub(in crate::io) struct DataSet {
    files: Vec<File>,
    position: Position,
    source: Box<dyn Source>,
    /// With the file that they were learned from.
    kept: (Vec<Column>, Arc<str>),
    fields: Vec<Field>,
    is_begun: bool,
}

impl DataSet {
    pub(in crate::io) fn open(
        paths: &[PathBuf],
        inputs: &[Input],
        options: &DataOptions,
        extras: Extras,
    ) -> Result<Self> {
        let pipes = paths.iter().filter(|path| path.as_os_str() == "-").count();
        ensure!(pipes <= 1, "standard input can be read only once");
        ensure!(!paths.is_empty(), "a data set needs at least one file");
        let is_sequence = |input: &Input| input.dtype() == DType::Sequence;
        let item = |it: &Input| if is_sequence(it) { it.part(it.item_types()) } else { it.clone() };
        let request = Request {
            name: "".into(),
            inputs: inputs.iter().map(item).collect(),
            are_items: inputs.iter().map(is_sequence).collect(),
            options: options.clone(),
            extras,
            warned: Arc::default(),
        };
        let files = paths.iter().map(|path| File::find(path, &request));
        let files = files.collect::<Result<Vec<_>>>()?;
        let source = files[0].open()?;
        let mut kept = source.kept().map(|it| (it.to_vec(), files[0].request.name.clone()));
        // A file that is missing is no pipe.
        let may_open =
            |it: &&File| it.is_lasting || it.path.as_ref().is_some_and(|it| !it.exists());
        for file in files[1..].iter().filter(may_open) {
            let Some(own) = file.open()?.kept().map(<[_]>::to_vec) else { continue };
            let first = kept.get_or_insert_with(|| (own.clone(), file.request.name.clone()));
            for (first, own) in first.0.iter_mut().zip(&own).filter(|it| it.1.dtype != DType::None)
            {
                first.fits(own).then(|| first.clone_from(own));
            }
            check_types(&own, &file.request.name, first)?;
        }
        let mut kept =
            kept.unwrap_or_else(|| (request.kept_texts(), files[0].request.name.clone()));
        for untyped in kept.0.iter_mut().filter(|column| column.dtype == DType::None) {
            *untyped = Column::new(&untyped.name, DType::String);
        }
        let mut fields = request.fields();
        fields.extend(kept.0.iter().map(Field::kept));
        Ok(Self { files, position: (0, 0), source, kept, fields, is_begun: false })
    }

    pub(in crate::io) fn kept(&self) -> &[Column] {
        &self.kept.0
    }

    /// These choose the files' formats.
    #[cfg(feature = "parquet")]
    pub(in crate::io) fn extensions(&self) -> impl Iterator<Item = &str> {
        self.files.iter().map(|file| &*file.extension)
    }

    /// Each file or folder, or `None` for a pipe.
    #[cfg(feature = "parquet")]
    pub(in crate::io) fn paths(&self) -> impl Iterator<Item = Option<&Path>> {
        self.files.iter().map(|file| file.path.as_deref().filter(|_| file.is_lasting))
    }

    /// Before any has been read: passes over the records up to a position.
    #[cfg(feature = "parquet")]
    pub(in crate::io) fn go_to(&mut self, (file, records): Position) -> Result<()> {
        if file > 0 {
            self.start(file)?;
        }
        self.position.1 = self.source.skip(records);
        while self.position.1 < records {
            ensure!(self.read()?.is_some(), "the data has fewer records than were done");
        }
        Ok(())
    }

    pub(in crate::io) fn record(&mut self, pool: &Arc<Pool>) -> Result<Option<Record>> {
        let (mut span, fault) = loop {
            match self.read()? {
                Some(found) => break found,
                None if self.position.0 + 1 == self.files.len() => return Ok(None),
                None => self.start(self.position.0 + 1)?,
            }
        };
        let (file, files) = (self.position.0 as f32, self.files.len() as f32);
        span.progress = span.progress.map(|share| (file + share) / files);
        let (are_items, memory) = (&self.files[0].request.are_items, |bytes| pool.storage(bytes));
        let (fields, kept) = self.fields.split_at_mut(are_items.len());
        let value =
            |it: &mut Field| if it.is_set { it.tensor(&memory) } else { Ok(Tensor::none()) };
        let kept = kept.iter_mut().map(value).collect::<Result<_>>();
        let kept = kept.map_err(|error| error.context(&span))?;

        let entry = |(field, &is_item): (&mut Field, _)| {
            let tensor = field.tensor(&memory)?;
            Ok((field.name.clone(), if is_item { Tensor::sequence(vec![tensor])? } else { tensor }))
        };
        let inputs = match fault.map(|()| fields.iter_mut().zip(are_items).map(entry).collect()) {
            Ok(Ok(entries)) => Ok(Tensors { entries, span: None }),
            Ok(Err::<_, Error>(error)) if error.kind() != ErrorKind::InvalidInput => {
                return Err(error.context(&span));
            }
            Ok(Err(error)) => Err(span.in_file(error)),
            Err(fault) => Err(fault),
        };
        let text = inputs.is_err().then(|| self.source.text()).flatten();
        let text = text.filter(|text| text.len() <= LARGEST_COPY);
        Ok(Some(Record { span, next: self.position, inputs, kept, text }))
    }

    fn read(&mut self) -> Result<super::Found> {
        self.is_begun = true;
        self.fields.iter_mut().for_each(Field::clear);
        let name = &self.files[self.position.0].request.name;
        let found = self.source.read(&mut self.fields).map_err(|error| error.context(name))?;
        self.position.1 += u64::from(found.is_some());
        Ok(found)
    }

    fn start(&mut self, number: usize) -> Result<()> {
        let file = self.files.get(number).ok_or_else(|| Error::invalid("a file is missing"))?;
        (self.source, self.position) = (file.open()?, (number, 0));
        self.source.kept().map_or(Ok(()), |own| check_types(own, &file.request.name, &self.kept))
    }
}

fn check_types(own: &[Column], file: &str, (first, other): &(Vec<Column>, Arc<str>)) -> Result<()> {
    own.iter().zip(first).try_for_each(|(own, first)| {
        let advice = "give it one type, or run a job for each kind of file";
        ensure!(
            own.fits(first) || first.dtype == DType::None,
            "{file}: `{}` is {own}, but {first} in {other}; {advice}",
            own.name
        );
        Ok(())
    })
}

impl Stage for DataSet {
    fn next(&mut self, feed: Feed<'_>) -> Result<Option<Tensors>> {
        let Some(Record { span, inputs, .. }) = self.record(feed.pool)? else { return Ok(None) };
        let inputs = inputs.map_err(|fault| fault.context(span.place().0))?;
        Ok(Some(Tensors { span: Some(span), ..inputs }))
    }

    fn restart(&mut self, _: u64) -> Result<()> {
        if self.is_begun {
            if let Some(pipe) = self.files[..=self.position.0].iter().find(|it| !it.is_lasting) {
                let why = "this can be read only once; save it as a file for more passes";
                return Err(Error::misuse(why).context(&pipe.request.name));
            }
            self.start(0)?;
            self.is_begun = false;
        }
        Ok(())
    }
}
