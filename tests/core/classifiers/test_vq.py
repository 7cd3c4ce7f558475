import numpy as np
import pytest
from scipy.spatial.distance import cdist

from earmark_core.classifiers.base import EnrollmentFeatures, Model
from earmark_core.classifiers.dvqsi import Dvqsi
from earmark_core.classifiers.dvqsi_u import DvqsiU
from earmark_core.classifiers.gvq import Gvq
from earmark_core.classifiers.lvq import Lvq, train_lvq1
from earmark_core.classifiers.pairwise_elimination import is_first_speaker_closer
from earmark_core.classifiers.segmentation import assign_subspaces
from earmark_core.classifiers.tsvq import Tsvq
from earmark_core.classifiers.vq import Vq
from earmark_core.numerics.kmeans import augment_codewords


def build_enrollments(*speakers):
    return [EnrollmentFeatures([np.float32(frames)], [[]]) for frames in speakers]


@pytest.fixture
def enrollments(rng):
    return build_enrollments(*(rng.normal(size=(300, 3)) + 0.5 * rng.normal(size=3) for _ in range(4)))


def compute_distortions(frames, codebook):
    return cdist(frames, codebook, "sqeuclidean").min(axis=1)


def test_vq_score_is_negated_mean_distortion(enrollments, rng):
    model, probe = Vq().fit(enrollments, rng), np.float32(rng.normal(size=(900, 3)))
    expected = [-compute_distortions(probe, speaker_model["codebook"]).mean() for speaker_model in model.speakers]
    np.testing.assert_allclose(Vq().build_scorer(model)(probe), expected, rtol=1e-4)


def test_tsvq_follows_the_nearest_branch_at_each_level(enrollments, rng):
    classifier, probe = Tsvq(breadth=3, depth=3), np.float32(rng.normal(size=(50, 3)))
    model = classifier.fit(enrollments, rng)

    def compute_tree_distortion(tree, frame, node=0):
        errors = np.sum((tree[node] - frame) ** 2, axis=1)
        child = 3 * node + 1 + errors.argmin()
        return compute_tree_distortion(tree, frame, child) if child < len(tree) else errors.min()

    expected = [
        -np.mean([compute_tree_distortion(speaker_model["tree"], frame) for frame in probe])
        for speaker_model in model.speakers
    ]
    np.testing.assert_allclose(classifier.build_scorer(model)(probe), expected, rtol=1e-4)


def test_tsvq_has_one_leaf_per_cluster(rng):
    tree = Tsvq(breadth=2, depth=2).fit_speaker(
        {}, build_enrollments(np.repeat([[0], [1], [10], [11]], 5, axis=0))[0], rng
    )["tree"]
    assert tree[..., 0].tolist() == [[0.5, 10.5], [0, 1], [10, 11]]


@pytest.mark.parametrize(
    ("classifier_class", "parameters"),
    [(Tsvq, {"breadth": 16, "depth": 9}), (Dvqsi, {"codebook_size": 4, "n_subspaces": 8})],
)
def test_invalid_parameter_combinations_raise_value_error(classifier_class, parameters):
    with pytest.raises(ValueError, match="must be at"):
        classifier_class(**parameters)


def test_lvq_attracts_target_codeword_and_repels_non_target_codeword():
    codebooks, frames = np.array([[[0.0]], [[10.0]]]), np.array([[2.0], [8], [5.8]])
    # The last frame is nearer to the first codeword only because the second was repelled by the previous frame.
    assert train_lvq1(codebooks, frames, np.array([0, 0, 0]), np.full(3, 0.5)).ravel() == pytest.approx([3.4, 11])


def test_gvq_updates_on_misclassified_segment_but_not_outside_window():
    codebooks = np.array([[[0.0]], [[4.0]], [[50.0]]])
    assert Gvq().update_codebooks(codebooks, augment_codewords(codebooks), np.array([[0.0], [1]]), 0, 0.1) == []
    assert Gvq().update_codebooks(codebooks, augment_codewords(codebooks), np.array([[2.0], [4]]), 0, 0.1) == [0, 1]
    assert codebooks.ravel() == pytest.approx([0.3, 4.1, 50])


@pytest.mark.parametrize("classifier", [Lvq(codebook_size=8), Gvq(codebook_size=8, run_frames=1, window=0.2)])
def test_refinement_misclassifies_fewer_training_frames_than_lbg(classifier, rng):
    speakers = build_enrollments(*(rng.normal(size=(150, 8)) + 0.3 * rng.normal(size=8) for _ in range(3)))

    def count_errors(classifier):
        speaker_models = classifier.fit(speakers, rng).speakers
        nearest = [
            np.argmin(
                [
                    compute_distortions(enrollment.clips[0], speaker_model["codebook"])
                    for speaker_model in speaker_models
                ],
                axis=0,
            )
            for enrollment in speakers
        ]
        return np.sum(nearest != np.arange(3)[:, None])

    assert count_errors(classifier) < count_errors(Vq(codebook_size=8))


@pytest.mark.parametrize(
    ("parameters", "expected"),
    [
        ({"h": 2}, [0, 0, 1, 2.5**2]),
        ({"h": 0}, [0, 0, 1, 1]),
        ({"t1": 2}, [0, 0, 1, 2]),
        ({"emphasis": "threshold", "c": 0.25}, [0, 0, 0.75, 2.5]),
    ],
)
def test_pair_weights_match_equations_3_1_to_3_5(parameters, expected):
    weights = Dvqsi(n_subspaces=4, **parameters).compute_subspace_weights(np.array([np.nan, -1, 2, 6]))
    assert weights == pytest.approx(expected)


@pytest.mark.parametrize(("distortion_limit", "expected"), [(np.inf, False), (5, True), (0, False)])
def test_t2_ignores_high_distortion_subspace_unless_none_remains(distortion_limit, expected):
    assert (
        is_first_speaker_closer(np.ones(2), np.array([[1, 20], [2, 10]]), np.ones(2), np.array([distortion_limit]))
        == expected
    )


@pytest.mark.parametrize("classifier_class", [Dvqsi, DvqsiU])
def test_equation_3_6_overrides_codebook_scores(classifier_class, enrollments, rng):
    classifier = classifier_class(codebook_size=8, n_subspaces=4, h=1, t2=0)
    model = classifier.fit(enrollments, rng)
    speaker_models = [model.speakers[3], model.speakers[1]]
    has_pair_segmentation = classifier_class is DvqsiU
    codebooks = [
        speaker_model["subspace_codebooks"][non_target_index if has_pair_segmentation else ...]
        for speaker_model, non_target_index in zip(speaker_models, (1, 3), strict=True)
    ]

    def compute_subspace_distortions(frames):
        subspace_indices = (
            assign_subspaces(frames, speaker_models[0]["planes"][[1]])[0]
            if has_pair_segmentation
            else cdist(frames, model.background_model["centres"]).argmin(1)
        )
        return [
            [compute_distortions(frames[subspace_indices == j], speaker_codebooks[j]) for j in range(4)]
            for speaker_codebooks in codebooks
        ]

    (target_a, non_target_a), (non_target_b, target_b) = (
        [
            np.array([distortions.mean() for distortions in speaker_distortions])
            for speaker_distortions in compute_subspace_distortions(enrollments[speaker_index].clips[0])
        ]
        for speaker_index in (3, 1)
    )
    variations = np.maximum((non_target_a - target_a) / target_a + (non_target_b - target_b) / target_b, 0)
    weights = np.minimum(4 * variations / variations.sum(), 2.5)
    score = classifier.build_scorer(Model(model.background_model, speaker_models))
    single_speaker_scorers = [
        classifier.build_scorer(Model(model.background_model, [speaker_model])) for speaker_model in speaker_models
    ]
    disagreement_count = 0
    for probe in np.float32(rng.normal(size=(60, 5, 3))):
        totals = [
            weights @ [distortions.sum() for distortions in speaker_distortions]
            for speaker_distortions in compute_subspace_distortions(probe)
        ]
        scores, codebook_scores = score(probe), np.concatenate([scorer(probe) for scorer in single_speaker_scorers])
        assert scores.argmax() == np.argmin(totals)
        assert scores.max() == pytest.approx(codebook_scores.max(), abs=1e-3)
        disagreement_count += scores.argmax() != codebook_scores.argmax()
    assert disagreement_count


@pytest.mark.parametrize("classifier_class", [Dvqsi, DvqsiU])
def test_elimination_scores_separate_target_from_impostor(classifier_class, enrollments, rng):
    score = classifier_class().build_scorer(classifier_class().fit(enrollments, rng))
    assert score(enrollments[2].clips[0]).max() > score(np.float32(rng.normal(size=(300, 3)))).max() + 0.3
