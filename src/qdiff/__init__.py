"""qdiff"""
