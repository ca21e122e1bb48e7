//! The two ways in which attributes describe trees.

use std::collections::HashMap;

use opweave_plugin::{Error, Node, Result, ensure};

use super::forest::{Branch, Demands, Forest, MEMBER, MODES};
use crate::ml::table::widened;
use crate::ml::{check_len, floats, ints, strings};

/// From this version on, a list of floats may be given as a tensor, which can hold `f64`.
pub(super) const TENSORS_SINCE: i64 = 3;

/// A list of floats, or its counterpart `{name}_as_tensor`.
pub(super) fn numbers(node: &Node<'_>, name: &str) -> Result<Vec<f64>> {
    let listed = floats(node, name)?;
    let precise = match node.opset() >= TENSORS_SINCE {
        true => tensor(node, &format!("{name}_as_tensor"))?,
        false => vec![],
    };
    ensure!(listed.is_empty() || precise.is_empty(), "`{name}` is also given as a tensor");
    Ok(if listed.is_empty() { precise } else { listed.into_iter().map(f64::from).collect() })
}

fn tensor(node: &Node<'_>, name: &str) -> Result<Vec<f64>> {
    node.tensor_attr(name)?.map_or(Ok(vec![]), widened)
}

fn ints_of_len(node: &Node<'_>, name: &str, len: usize) -> Result<Vec<i64>> {
    let items = ints(node, name)?;
    check_len(name, items.len(), len).map(|()| items)
}

/// For each node, whether a missing value goes to the true child.
fn missing_is_true(node: &Node<'_>, len: usize) -> Result<Vec<bool>> {
    let name = "nodes_missing_value_tracks_true";
    let mut flags = ints(node, name)?;
    if flags.is_empty() {
        flags.resize(len, 0);
    }
    check_len(name, flags.len(), len)?;
    Ok(flags.into_iter().map(|flag| flag == 1).collect())
}

fn target(id: i64, targets: usize) -> Result<u32> {
    let fitting = u32::try_from(id).ok().filter(|&id| (id as usize) < targets);
    fitting.ok_or_else(|| Error::invalid(format_args!("target {id} is not one of the {targets}")))
}

fn check_size(nodes: usize, items: usize) -> Result<()> {
    ensure!(nodes.max(items) < u32::MAX as usize, "the trees are too large");
    Ok(())
}

/// Reads trees whose nodes have ids. The attributes of the weights start with `prefix`.
pub(super) fn by_id(
    node: &Node<'_>,
    prefix: &str,
    targets: usize,
) -> Result<(Forest<f64>, Demands)> {
    let (trees, thresholds) = (ints(node, "nodes_treeids")?, numbers(node, "nodes_values")?);
    let (count, modes) = (trees.len(), strings(node, "nodes_modes")?);
    check_len("nodes_values", thresholds.len(), count)?;
    check_len("nodes_modes", modes.len(), count)?;
    let [ids, features, falses, trues] = ["node", "feature", "falsenode", "truenode"]
        .map(|what| ints_of_len(node, &format!("nodes_{what}ids"), count));
    let (ids, features, falses, trues) = (ids?, features?, falses?, trues?);
    let weights = numbers(node, &format!("{prefix}_weights"))?;
    let [weight_trees, weight_nodes, weight_targets] = ["tree", "node", ""]
        .map(|what| ints_of_len(node, &format!("{prefix}_{what}ids"), weights.len()));
    check_size(count, weights.len())?;

    let name = |at: usize| format!("node {} of tree {}", ids[at], trees[at]);
    let (mut positions, mut firsts, mut roots) =
        (HashMap::with_capacity(count), HashMap::new(), vec![]);
    for at in 0..count {
        let is_new = positions.insert((trees[at], ids[at]), at as u32).is_none();
        ensure!(is_new, "{} is listed twice", name(at));
        if at == 0 || trees[at] != trees[at - 1] {
            let is_new = firsts.insert(trees[at], at).is_none();
            ensure!(is_new, "the nodes of tree {} are not listed together", trees[at]);
            roots.push(at as u32);
        }
    }
    let find = |tree: i64, id: i64| {
        let missing = || Error::invalid(format_args!("tree {tree} has no node {id}"));
        positions.get(&(tree, id)).copied().ok_or_else(missing)
    };

    let (missing, mut nodes) = (missing_is_true(node, count)?, Vec::with_capacity(count));
    for (at, mode) in modes.iter().enumerate() {
        if mode == b"LEAF" {
            nodes.push(Branch::leaf(at as u32));
            continue;
        }
        let known = MODES.iter().find(|(name, test)| name.as_bytes() == mode && test & MEMBER == 0);
        let unknown = || format!("{} has the unknown mode \"{}\"", name(at), mode.escape_ascii());
        let &(_, mode) = known.ok_or_else(|| Error::invalid(unknown()))?;
        let children = [find(trees[at], falses[at])?, find(trees[at], trues[at])?];
        nodes.push(Branch::new(mode, features[at], thresholds[at], missing[at], children)?);
    }

    let mut placed = Vec::with_capacity(weights.len());
    let places = weight_trees?.into_iter().zip(weight_nodes?).zip(weight_targets?);
    for (((tree, id), target_id), weight) in places.zip(weights) {
        placed.push((find(tree, id)?, target(target_id, targets)?, weight));
    }
    // Old converters give weights to branches too.
    placed.retain(|&(at, ..)| modes[at as usize] == b"LEAF");
    placed.sort_by_key(|&(at, ..)| at);
    // With one target, ONNX Runtime reads only the first weight of a leaf.
    if targets == 1 {
        placed.dedup_by_key(|&mut (at, ..)| at);
    }
    let (mut spans, mut end) = (vec![0..0; count], 0);
    for group in placed.chunk_by(|a, b| a.0 == b.0) {
        spans[group[0].0 as usize] = end..end + group.len() as u32;
        end += group.len() as u32;
    }
    let weights = placed.into_iter().map(|(_, target, weight)| (target, weight)).collect();
    let forest = Forest { roots, nodes, spans, weights, members: vec![] };
    forest.check(&name).map(|demands| (forest, demands))
}

/// Reads the trees of `TreeEnsemble`, whose branches and leaves have lists of their own.
pub(super) fn by_position(node: &Node<'_>, targets: usize) -> Result<(Forest<f64>, Demands)> {
    let (modes, thresholds) = (tensor(node, "nodes_modes")?, tensor(node, "nodes_splits")?);
    let (count, weights) = (modes.len(), tensor(node, "leaf_weights")?);
    check_len("nodes_splits", thresholds.len(), count)?;
    let [features, falses, false_leaves, trues, true_leaves] =
        ["featureids", "falsenodeids", "falseleafs", "truenodeids", "trueleafs"]
            .map(|what| ints_of_len(node, &format!("nodes_{what}"), count));
    let (features, sides) = (features?, [(falses?, false_leaves?), (trues?, true_leaves?)]);
    let (missing, listed) = (missing_is_true(node, count)?, tensor(node, "membership_values")?);
    check_size(count + weights.len(), listed.len())?;

    let find = |id: i64, is_leaf: bool| {
        let (what, first, len) =
            if is_leaf { ("leaf", count, weights.len()) } else { ("node", 0, count) };
        ensure!((0..len as i64).contains(&id), "there is no {what} {id}");
        Ok(first as u32 + id as u32)
    };
    let (mut nodes, mut spans, mut members) = (vec![], vec![], vec![]);
    let mut sets = listed.split_inclusive(|value| value.is_nan());
    for (at, &number) in modes.iter().enumerate() {
        let known = MODES.get(number as usize).filter(|_| number >= 0.0);
        let unknown = || Error::invalid(format_args!("node {at} has the unknown mode {number}"));
        let (&(_, mode), start) = (known.ok_or_else(unknown)?, members.len());
        if mode & MEMBER != 0 {
            let lacking = || format!("`membership_values` has no set for node {at}");
            let set = sets.next().ok_or_else(|| Error::invalid(lacking()))?;
            members.extend(set.iter().filter(|value| !value.is_nan()));
            members[start..].sort_by(f64::total_cmp);
        }
        let [no, yes] = sides.each_ref().map(|(ids, leaves)| find(ids[at], leaves[at] != 0));
        nodes.push(Branch::new(mode, features[at], thresholds[at], missing[at], [no?, yes?])?);
        spans.push(start as u32..members.len() as u32);
    }
    ensure!(sets.next().is_none(), "`membership_values` has more sets than nodes test");

    let leaves = 0..weights.len() as u32;
    nodes.extend(leaves.clone().map(|leaf| Branch::leaf(count as u32 + leaf)));
    spans.extend(leaves.map(|leaf| leaf..leaf + 1));
    let roots = ints(node, "tree_roots")?.into_iter().map(|id| find(id, false));
    let roots = roots.collect::<Result<_>>()?;
    let ids = ints_of_len(node, "leaf_targetids", weights.len())?;
    let weights =
        ids.into_iter().zip(weights).map(|(id, weight)| Ok((target(id, targets)?, weight)));
    let forest = Forest { roots, nodes, spans, weights: weights.collect::<Result<_>>()?, members };
    let name = |at: usize| format!("node {at}");
    forest.check(&name).map(|demands| (forest, demands))
}
