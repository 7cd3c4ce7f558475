"""Published results: accuracy in percent from Zhou (2005), and EER in percent from Ramachandran et al. (2002)."""

SUBSPACE_COUNTS = (2, 4, 8, 16, 32)
H_VALUES = (1, 2, 3, 4, 5, 6)
C_VALUES = (0, 0.25, 0.5, 0.75, 1)

# By table number: VQ, then DVQSI with rows for SUBSPACE_COUNTS and columns for H_VALUES or C_VALUES.
# fmt: off
CHAPTER_3 = {
    1: (53, [[53, 53, 60, 60, 53, 60], [60, 60, 60, 67, 67, 60], [67, 73, 73, 67, 67, 60],
             [60, 67, 67, 67, 67, 60], [60, 60, 47, 27, 13, 27]]),
    2: (53, [[53, 53, 53, 60, 47], [60, 60, 60, 67, 60], [67, 73, 80, 73, 53],
             [60, 60, 67, 67, 60], [60, 60, 60, 47, 53]]),
    3: (70, [[75, 80, 75, 75, 75, 75], [65, 60, 65, 55, 55, 50], [85, 85, 70, 65, 65, 65],
             [80, 75, 60, 45, 40, 35], [55, 50, 45, 45, 40, 35]]),
    4: (70, [[75, 75, 80, 75, 65], [65, 55, 60, 60, 55], [85, 85, 85, 70, 65],
             [80, 75, 75, 65, 50], [55, 55, 55, 50, 50]]),
}
# fmt: on
TABLE_6_DVQSI = {"300": 68.6, "∞": 68.6}
TABLE_7 = {
    "200": 40.0,
    "225": 51.4,
    "250": 68.6,
    "275": 71.4,
    "300": 71.4,
    "325": 71.4,
    "350": 60.0,
    "400": 54.3,
    "∞": 51.4,
}
TABLE_8 = {"vq": 62.9, "dvqsi": 68.6, "dvqsi-u": 71.4, "advqsi": 71.4}
# MFCC and LAR by distortion, the same by probability, and fused.
TABLE_10 = {"calls": (77.1, 77.1, 74.3, 77.1, 82.9), "passphrase": (77.1, 82.9, 82.9, 77.1, 88.6)}

SURVEY_TABLE_1 = {"landline": ("1.46 NTN", "1.15 NTN+HMM", "0.84"), "mobile": ("5.99 DTW", "3.71 NTN+DTW", "3.71")}
SURVEY_TABLE_2 = {"landline": ("0.99", "0.95", "0.84"), "mobile": ("4.27", "3.75", "3.71")}
