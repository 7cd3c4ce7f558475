"""Classifiers by the name that users give as `engine`."""

from earmark_core.classifiers.advqsi import Advqsi
from earmark_core.classifiers.base import Classifier
from earmark_core.classifiers.bayes import Bayes
from earmark_core.classifiers.dhmm import DiscreteHmm
from earmark_core.classifiers.dtw import Dtw
from earmark_core.classifiers.dvqsi import Dvqsi
from earmark_core.classifiers.dvqsi_u import DvqsiU
from earmark_core.classifiers.gmm import Gmm
from earmark_core.classifiers.gmm_ubm import GmmUbm
from earmark_core.classifiers.gvq import Gvq
from earmark_core.classifiers.hmm import Hmm
from earmark_core.classifiers.knn import Knn
from earmark_core.classifiers.lvq import Lvq
from earmark_core.classifiers.mlp import Mlp
from earmark_core.classifiers.nn_distance import NnDistance
from earmark_core.classifiers.ntn import Ntn
from earmark_core.classifiers.parzen import Parzen
from earmark_core.classifiers.rbf import Rbf
from earmark_core.classifiers.tdnn import Tdnn
from earmark_core.classifiers.tree import DecisionTree
from earmark_core.classifiers.tsvq import Tsvq
from earmark_core.classifiers.vq import Vq
from earmark_core.passphrase.verifier import Passphrase

CLASSIFIERS: dict[str, type[Classifier]] = {
    "vq": Vq,
    "advqsi": Advqsi,
    "tree": DecisionTree,
    "ntn": Ntn,
    "mlp": Mlp,
    "rbf": Rbf,
    "tdnn": Tdnn,
    "knn": Knn,
    "nn-distance": NnDistance,
    "bayes": Bayes,
    "parzen": Parzen,
    "gmm": Gmm,
    "gmm-ubm": GmmUbm,
    "dhmm": DiscreteHmm,
    "hmm": Hmm,
    "dtw": Dtw,
    "passphrase": Passphrase,
    "tsvq": Tsvq,
    "dvqsi": Dvqsi,
    "dvqsi-u": DvqsiU,
    "lvq": Lvq,
    "gvq": Gvq,
}
