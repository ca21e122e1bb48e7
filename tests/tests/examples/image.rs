use std::fs;

use opweave::{DType, Engine, ErrorKind, Graph, Node, Result};
use opweave_tests::{everywhere, here_and_isolated, plugin};
use png::{BitDepth, ColorType};

use crate::{assert_error, folder, predictor, run_pipeline, strings};

/// A PNG file from its rows of samples.
fn png(rows: &[&[u8]], colour: ColorType, depth: BitDepth, exif: Option<Vec<u8>>) -> Vec<u8> {
    let width = rows[0].len() * 8 / depth as usize / colour.samples();
    let (mut file, mut info) = (Vec::new(), png::Info::with_size(width as u32, rows.len() as u32));
    (info.color_type, info.bit_depth, info.exif_metadata) = (colour, depth, exif.map(Into::into));
    info.palette = (colour == ColorType::Indexed).then(|| vec![0, 0, 0, 10, 20, 30].into());
    let mut writer = png::Encoder::with_info(&mut file, info).unwrap().write_header().unwrap();
    writer.write_image_data(&rows.concat()).unwrap();
    writer.finish().unwrap();
    file
}

/// A square JPEG file, grey or in colour by the length of a pixel.
fn jpeg<const N: usize>(
    side: u16,
    pixel: impl Fn(u16, u16) -> [u8; N],
    configure: impl FnOnce(&mut jpeg_encoder::Encoder<&mut Vec<u8>>),
) -> Vec<u8> {
    let samples: Vec<_> = (0..side * side).flat_map(|at| pixel(at % side, at / side)).collect();
    let colour = if N == 1 { jpeg_encoder::ColorType::Luma } else { jpeg_encoder::ColorType::Rgb };
    let mut file = Vec::new();
    let mut encoder = jpeg_encoder::Encoder::new(&mut file, 100);
    configure(&mut encoder);
    encoder.encode(&samples, side, side, colour).unwrap();
    file
}

/// EXIF data with one field.
fn exif(orientation: u8) -> Vec<u8> {
    [&b"MM\0\x2a\0\0\0\x08\0\x01\x01\x12\0\x03\0\0\0\x01\0"[..], &[orientation], &[0; 6]].concat()
}

fn decode(engine: &Engine, file: &[u8], side: i64) -> Result<Vec<u8>> {
    let node = Node::new("n", "image.Decode").inputs(["content", "name"]);
    let node = node.attr("resize", side).attr("crop", side);
    let graph =
        Graph::new().input("content", DType::String, [1]).constant("name", strings(&["a/b"]));
    let predictor = predictor(engine, "image", graph.node(node).output("pixels", "n"))?;
    Ok(predictor.run([("content", strings(&[file]))])?["pixels"].data()?.to_vec())
}

#[track_caller]
fn assert_close(found: &[u8], expected: &[u8]) {
    let is_close = found.iter().zip(expected).all(|(a, b)| a.abs_diff(*b) <= 2);
    assert!(is_close && found.len() == expected.len(), "{found:?} is not {expected:?}");
}

#[test]
fn the_pipeline_names_the_best_classes_of_each_file() {
    let scratch = tempfile::tempdir().unwrap();
    let write = |name, content: &[u8]| fs::write(scratch.path().join(name), content).unwrap();
    let pipeline = fs::read_to_string(folder("image").join("pipeline.toml")).unwrap();
    write("pipeline.toml", pipeline.replace("resnet18.onnx", "colour.toml").as_bytes());
    // In place of the network, one whose logits are the mean of each channel.
    let model = r#"
        version = 1
        inputs.input = { type = "f32", shape = ["batch", 3, 224, 224] }
        outputs.logits = "flat"
        nodes.mean = { op = "GlobalAveragePool", inputs = ["input"] }
        nodes.flat = { op = "Flatten", inputs = ["mean"] }
    "#;
    write("colour.toml", model.as_bytes());
    write("classes.txt", b"red\ngreen\nblue\n");
    fs::create_dir(scratch.path().join("pictures")).unwrap();
    write("pictures/grass.png", &png(&[&[0, 255, 0]], ColorType::Rgb, BitDepth::Eight, None));
    write("pictures/night.jpg", &jpeg(20, |_, _| [0], |_| ()));
    assert_eq!(
        run_pipeline(scratch.path(), &plugin("image"), "--data pictures"),
        [
            "[0] grass.png green 97.6%, blue 1.4%, red 1.0%",
            "[1] night.jpg blue 39.6%, green 31.4%, red 29.0%"
        ]
    );
}

#[test]
fn every_kind_of_pixel_becomes_red_green_and_blue() {
    everywhere(|engine| {
        let kinds: [(_, _, &[u8], _); 7] = [
            (ColorType::Grayscale, BitDepth::One, &[0xff], [255; 3]),
            (ColorType::Grayscale, BitDepth::Sixteen, &[0x40, 0x20], [0x40; 3]),
            (ColorType::GrayscaleAlpha, BitDepth::Eight, &[0, 51], [204; 3]),
            (ColorType::Indexed, BitDepth::Eight, &[1], [10, 20, 30]),
            (ColorType::Rgb, BitDepth::Sixteen, &[1, 0, 2, 0, 3, 0], [1, 2, 3]),
            (ColorType::Rgba, BitDepth::Eight, &[1, 2, 3, 255], [1, 2, 3]),
            (ColorType::Rgba, BitDepth::Eight, &[1, 2, 3, 0], [255; 3]),
        ];
        for (colour, depth, row, expected) in kinds {
            assert_eq!(decode(engine, &png(&[row], colour, depth, None), 1).unwrap(), expected);
        }
        assert_close(&decode(engine, &jpeg(9, |_, _| [90], |_| ()), 1).unwrap(), &[90; 3]);
        for progressive in [false, true] {
            let file = jpeg(9, |_, _| [200, 100, 50], |jpeg| jpeg.set_progressive(progressive));
            assert_close(&decode(engine, &file, 1).unwrap(), &[200, 100, 50]);
        }
    });
}

#[test]
fn pictures_are_turned_upright() {
    here_and_isolated(|engine| {
        let greys = |file: Vec<u8>| -> Vec<_> {
            decode(engine, &file, 2).unwrap().into_iter().step_by(3).collect()
        };
        // The middle square of four by two pixels, for each orientation. 9 is not one.
        let squares = [[1, 2, 3, 4], [2, 1, 4, 3], [4, 3, 2, 1], [3, 4, 1, 2], [1, 3, 2, 4]];
        let squares =
            squares.into_iter().chain([[3, 1, 4, 2], [4, 2, 3, 1], [2, 4, 1, 3], [1, 2, 3, 4]]);
        for (orientation, square) in (1..).zip(squares) {
            let (rows, exif) = ([&[0, 1, 2, 0][..], &[0, 3, 4, 0]], Some(exif(orientation)));
            assert_eq!(greys(png(&rows, ColorType::Grayscale, BitDepth::Eight, exif)), square);

            let segment = [&b"Exif\0\0"[..], &self::exif(orientation)].concat();
            let pixel = |x, y| [(1 + x + 2 * y) as u8 * 20];
            let file = jpeg(2, pixel, |jpeg| jpeg.add_app_segment(1, segment).unwrap());
            assert_close(&greys(file), &square.map(|grey| grey * 20));
        }
    });
}

#[test]
fn a_damaged_or_huge_picture_is_an_error_with_its_name() {
    here_and_isolated(|engine| {
        let refuses = |file: &[u8], words: &str| {
            let error = decode(engine, file, 1).expect_err(&format!("{} bytes", file.len()));
            assert_error(&error, ErrorKind::InvalidInput, &format!("picture `a/b`: it {words}"));
        };
        refuses(b"", "is neither a JPEG nor a PNG");
        refuses(b"GIF89a", "is neither a JPEG nor a PNG");

        let noise = |x: u16, y: u16| [(x * y % 251) as u8, (x * 7) as u8, (y * 13) as u8];
        let rows: Vec<Vec<_>> =
            (0..40).map(|y| (0..40).flat_map(|x| noise(x, y)).collect()).collect();
        let rows: Vec<_> = rows.iter().map(Vec::as_slice).collect();
        let [plain, progressive] = [false, true].map(|p| jpeg(40, noise, |j| j.set_progressive(p)));
        for file in [&plain, &progressive, &png(&rows, ColorType::Rgb, BitDepth::Eight, None)] {
            decode(engine, file, 1).unwrap();
            (4..file.len() - 2).step_by(29).for_each(|len| refuses(&file[..len], "is damaged"));
        }

        let mut huge = plain;
        let frame = huge.windows(2).position(|marker| marker == [0xff, 0xc0]).unwrap();
        huge[frame + 5..][..4].fill(0xff);
        refuses(&huge, "has 65535×65535 pixels, and `max_pixels` is 128000000");
        let mut huge = Vec::new();
        let mut writer = png::Encoder::new(&mut huge, 100_000, 100_000).write_header().unwrap();
        writer.write_chunk(png::chunk::IDAT, &[0; 8]).unwrap();
        drop(writer);
        refuses(&huge, "has 100000×100000 pixels");
    });
}
